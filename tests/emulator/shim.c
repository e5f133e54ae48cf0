// Loaded before bochscpu 0.4.0, whose symbols it overrides: that is why the version is pinned.

#include <stdarg.h>

// <stdio.h> and <stdlib.h> of a newer glibc would rename these to the two functions below.
unsigned long long strtoull(const char*, char**, int);
int vsscanf(const char*, const char*, va_list);

// The wheel needs these from glibc 2.38.
unsigned long long __isoc23_strtoull(const char* text, char** end, int base) { return strtoull(text, end, base); }

int __isoc23_sscanf(const char* text, const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int count = vsscanf(text, format, values);
    va_end(values);
    return count;
}

// The wheel always makes a Cannon Lake; machine.py points this at a later model.
void* (*make_model)(void* cpu);
void* _Z23create_corei3_cnl_cpuidP8BX_CPU_C(void* cpu) { return make_model(cpu); }

// Bochs computes vcvtne2ps2bf16 wrongly, so it must fault, and machine.py then does it.
void (*undefined_opcode)(void* cpu, void* instruction);
void _ZN8BX_CPU_C30VCVTNE2PS2BF16_MASK_VphHpsWpsREP15bxInstruction_c(void* cpu, void* instruction) {
    undefined_opcode(cpu, instruction);
}

unsigned host_mxcsr(void) { return __builtin_ia32_stmxcsr(); }

"""A Sapphire Rapids in Bochs, whose virtual addresses are the process's own."""

import atexit
import ctypes
import shlex
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from iced_x86 import Code, Decoder, Register

from .memory import PAGE, Fault, HostMemory
from .tiles import Tiles

UNDEFINED_OPCODE, PAGE_FAULT = 6, 14
PRESENT, WRITABLE = 1, 2  # in a page table's entry; the second also marks a write in a page fault's error code
RETURN_ADDRESS = 0xD00  # in the first page, which no process maps
CALLEE_SAVED = {name: 0x5AFE0000 + n for n, name in enumerate(("rbx", "rbp", "r12", "r13", "r14", "r15"))}
GPRS = {getattr(Register, name.upper()): name for name in (*CALLEE_SAVED, "rax", "rcx", "rdx", "rsi", "rdi")}
GPRS |= {getattr(Register, f"R{n}"): f"r{n}" for n in range(8, 12)}

# Bochs cannot stop before a faulting instruction, so a fault enters a handler of the guest's, which stops there.
# One page holds that handler, the tables that lead to it, and its stack. Offsets are in 8-byte words.
IDT, GDT, TSS, HANDLER, ERROR_CODE, SAVED_RIP, SAVED_RSP = 0, 64, 96, 128, 506, 507, 510
STOP, RESUME = b"\x0f\x0b", b"\x48\xcf"  # ud2, iretq


def load_bochs():
    with tempfile.TemporaryDirectory() as folder:
        compiler, library = shlex.split(sysconfig.get_config_var("CC")), Path(folder, "shim.so")
        subprocess.run([*compiler, "-shared", "-fPIC", Path(__file__).with_name("shim.c"), "-o", library], check=True)
        shim = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    import bochscpu

    core = ctypes.CDLL(bochscpu._bochscpu.__file__)
    for pointer, symbol in [
        ("make_model", "_Z28create_sapphire_rapids_cpuidP8BX_CPU_C"),
        ("undefined_opcode", "_ZN8BX_CPU_C15UndefinedOpcodeEP15bxInstruction_c"),
    ]:
        ctypes.c_void_p.in_dll(shim, pointer).value = ctypes.cast(core[symbol], ctypes.c_void_p).value
    return shim, core["_Z12flushICachesv"]


shim, forget_decoded_code = load_bochs()
import bochscpu  # noqa: E402 (only after the shim)
import bochscpu.memory  # noqa: E402


def with_fields(target, **fields):
    for name, value in fields.items():
        setattr(target, name, value)
    return target


class PageTables:
    """Maps pages as they are touched. `clear` forgets them, since the process may have changed their protection."""

    def __init__(self):
        self.spare_tables = []
        self.clear()

    def clear(self):
        self.frames, self.tables = {}, {}
        self.root = self.new_table()

    def frame(self, page):
        if page not in self.frames:
            self.frames[page] = (256 + len(self.frames)) * PAGE
            bochscpu.memory.page_insert(self.frames[page], page)
        return self.frames[page]

    def new_table(self):
        if len(self.tables) == len(self.spare_tables):
            self.spare_tables.append(bochscpu.memory.allocate_host_page())
        page = self.spare_tables[len(self.tables)]
        ctypes.memset(page, 0, PAGE)
        self.tables[self.frame(page)] = (ctypes.c_uint64 * 512).from_address(page)
        return self.frame(page)

    def map(self, address, write):
        table = self.tables[self.root]
        for shift in (39, 30, 21):
            entry = address >> shift & 511
            table[entry] = table[entry] or self.new_table() | PRESENT | WRITABLE
            table = self.tables[table[entry] & -PAGE]
        table[address >> 12 & 511] = self.frame(address & -PAGE) | PRESENT | WRITABLE * write


class Machine:
    def __init__(self):
        self.memory = HostMemory()
        self.session, self.pages, self.tiles = bochscpu.Session(), PageTables(), Tiles(self.memory)
        self.cpu, self.hooks = self.session.cpu, [with_fields(bochscpu.Hook(), exception=self.on_exception)]
        self.stack = np.empty(1 << 14, np.uint64)
        self.system = bochscpu.memory.allocate_host_page()
        self.words = (ctypes.c_uint64 * 512).from_address(self.system)
        self.handler = self.system + 8 * HANDLER
        self.install_handler()
        self.state = self.long_mode()

    def install_handler(self):
        gate = self.handler & 0xFFFF | 8 << 16 | 0x8E01 << 32 | (self.handler >> 16 & 0xFFFF) << 48  # on stack IST1
        self.words[IDT:GDT] = [gate, self.handler >> 32] * 32
        self.words[GDT : GDT + 3] = 0, 0x00AF9B000000FFFF, 0x00CF93000000FFFF  # null, code, data
        ctypes.c_uint64.from_address(self.system + 8 * TSS + 36).value = self.system + PAGE  # IST1
        ctypes.memmove(self.handler, STOP + RESUME, 4)

    def long_mode(self):
        def segment(selector, attr, base=0, limit=0xFFFFFFFF):
            return with_fields(bochscpu.Segment(), present=True, selector=selector, base=base, limit=limit, attr=attr)

        def table(first, end):
            return with_fields(bochscpu.GlobalSegment(), base=self.system + 8 * first, limit=8 * (end - first) - 1)

        return with_fields(
            bochscpu.State(),
            **{"cr0": 0x80010033, "cr4": 0x40620, "efer": 0xD01, "xcr0": 0xE7},  # paging, AVX-512, 64 bits
            **{"rflags": 2, "mxcsr_mask": 0xFFFF, "idtr": table(IDT, GDT), "gdtr": table(GDT, TSS)},
            **{"cs": segment(8, 0xA09B), "tr": segment(24, 0x8B, self.system + 8 * TSS, 103)},
            **dict.fromkeys(("ds", "ss", "es", "fs", "gs"), segment(16, 0xC093)),
            **CALLEE_SAVED,
        )

    def on_exception(self, session, _, vector, error_code):
        if self.cpu.rip - self.handler in range(16):
            session.stop()
        else:
            self.vector = int(getattr(vector, "value", vector))

    def call(self, code, argument):
        """Runs `void code(argument)`."""
        forget_decoded_code()
        self.tiles.spoil()
        self.pages.clear()
        self.pages.map(self.system, write=True)
        self.stack[:-1], self.stack[-1] = 2**64 - 1, RETURN_ADDRESS
        top = self.stack[-1:].ctypes.data
        fields = {"rip": code, "rsp": top, "rdi": argument, "cr3": self.pages.root, "mxcsr": shim.host_mxcsr()}
        self.cpu.state = with_fields(self.state, **fields)
        while True:
            self.session.run(self.hooks)
            if self.words[SAVED_RIP] == RETURN_ADDRESS:
                break
            try:
                self.handle_fault()
            except Fault as fault:
                raise Fault(f"{fault}, at +{self.words[SAVED_RIP] - code:#x} in the kernel") from None
            self.cpu.rsp, self.cpu.rip = self.system + 8 * SAVED_RIP, self.handler + len(STOP)
        if self.words[SAVED_RSP] != top + 8 or any(getattr(self.cpu, r) != value for r, value in CALLEE_SAVED.items()):
            raise Fault("the kernel changed a register that belongs to its caller")

    def handle_fault(self):
        if self.vector == PAGE_FAULT:
            write = bool(self.words[ERROR_CODE] & WRITABLE)
            self.memory.check(self.cpu.cr2, write)
            self.pages.map(self.cpu.cr2, write)
        elif self.vector == UNDEFINED_OPCODE:
            at = self.words[SAVED_RIP]
            instruction = Decoder(64, ctypes.string_at(at, 15), ip=at).decode()
            base = (self.register(instruction.memory_base) + instruction.memory_displacement) % 2**64
            index = ctypes.c_int64(self.register(instruction.memory_index) * instruction.memory_index_scale).value
            if instruction.code == Code.EVEX_VCVTNE2PS2BF16_ZMM_K1Z_ZMM_ZMMM512B32:
                self.convert_two_to_bfloat16(*(instruction.op_register(i) - Register.ZMM0 for i in range(3)))
            else:
                self.tiles.execute(instruction, base, index)
            self.words[SAVED_RIP] = instruction.next_ip
        else:
            raise Fault(f"exception {self.vector}")

    def convert_two_to_bfloat16(self, to, high, low):
        """Rounds to even, and takes denormals for zero."""
        zmm = type(self.cpu).zmm  # a property whose accessors need the register's number
        bits = np.array([zmm.fget(self.cpu, number).q for number in (low, high)], np.uint64).view(np.uint32).ravel()
        values = np.where(bits & 0x7F800000, bits, bits & 0x80000000).view(np.float32)
        with np.errstate(all="ignore"):
            words = values.astype(ml_dtypes.bfloat16).view(np.uint64).tolist()
        zmm.fset(self.cpu, to, with_fields(zmm.fget(self.cpu, to), q=words))

    def register(self, name):
        """0 for none, and for rip: the decoder adds that to the displacement."""
        return self.words[SAVED_RSP] if name == Register.RSP else getattr(self.cpu, GPRS[name]) if name in GPRS else 0


@cache
def shared_machine():
    machine = Machine()
    atexit.register(vars(machine).clear)  # bochscpu aborts if its objects outlive it
    return machine

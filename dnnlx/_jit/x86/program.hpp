// Emits lane-wise programs.
#pragma once

#include <array>

#include "dnnlx/program.hpp"
#include "vec.hpp"

namespace dnnlx {

// Any instruction but an input or an output.
using Sources = std::array<Reg, 4>;
void emit_arithmetic(Generator& g, Vec& vec, const Instruction& i, const Reg& to, const Sources& sources);

using Constant = std::pair<double, bool>;  // a value, and whether it is an integer
using Constants = std::map<Constant, Reg>;
// Loads the constants that `program` uses most into as many registers, for a program that is emitted many times.
Constants hold_constants(Generator& g, Vec& vec, const Program& program, int registers);

// Emits `program` on the registers `slots`. `input` fills a register; `output` must keep one that is read later.
using Transfer = std::function<void(int number, const Reg& r, bool integer)>;
void emit_program(Generator& g, Vec& vec, const Program& program, const std::vector<Reg>& slots, const Transfer& input,
                  const Transfer& output, const Constants& held = {});

}  // namespace dnnlx

#include "program.hpp"

namespace dnnlx {

void emit_arithmetic(Generator& g, Vec& vec, const Instruction& i, const Reg& to, const Sources& sources) {
    const auto& [a, b, c, d] = sources;
    switch (i.op) {
        case OP_INPUT:
        case OP_OUTPUT: break;
        case OP_CONSTANT: vec.set(to, i.value, i.integer); break;
        case OP_ADD: vec.add(to, a, b, i.integer); break;
        case OP_SUB: vec.sub(to, a, b, i.integer); break;
        case OP_MUL: vec.mul(to, a, b, i.integer); break;
        case OP_DIV: vec.div(to, a, b); break;
        case OP_FMA: vec.fma(to, a, b, c); break;
        case OP_MIN: vec.min(to, a, b, i.integer); break;
        case OP_MAX: vec.max(to, a, b, i.integer); break;
        case OP_ABS: vec.abs(to, a); break;
        case OP_SQRT: vec.sqrt(to, a); break;
        case OP_ROUGH_RSQRT: vec.rough_rsqrt(to, a); break;
        case OP_ROUND: vec.round(to, a); break;
        case OP_POW2: vec.pow2(to, a); break;
        case OP_EXPONENT: vec.exponent(to, a); break;
        case OP_IF_LESS: vec.select(to, a, Vec::LESS, b, c, d); break;
        case OP_IF_EQUAL: vec.select(to, a, Vec::EQUAL, b, c, d); break;
        case OP_TO_FLOAT: g.vcvtdq2ps(to, a); break;
        case OP_SHIFT_LEFT: vec.shift_left(to, a, static_cast<uint8_t>(i.value)); break;
        case OP_SHIFT_RIGHT: g.vpsrad(to, a, static_cast<uint8_t>(i.value)); break;
    }
}

Constants hold_constants(Generator& g, Vec& vec, const Program& program, int registers) {
    std::multimap<int, Constant, std::greater<>> by_uses;
    std::map<Constant, int> uses;
    for (const Instruction& i : program.code)
        if (i.op == OP_CONSTANT && i.value) ++uses[{i.value, i.integer}];
    for (const auto& [constant, count] : uses) by_uses.emplace(count, constant);
    Constants held;
    for (const auto& [count, constant] : by_uses)
        if (registers-- > 0) vec.set(held[constant] = g.reg(), constant.first, constant.second);
    return held;
}

void emit_program(Generator& g, Vec& vec, const Program& program, const std::vector<Reg>& slots, const Transfer& input,
                  const Transfer& output, const Constants& held) {
    std::vector<Reg> values = slots;  // where each slot's value is
    for (const Instruction& i : program.code) {
        if (i.op == OP_OUTPUT) {
            output(static_cast<int>(i.value), values[i.a], i.integer);
        } else if (const auto found = i.op == OP_CONSTANT ? held.find({i.value, i.integer}) : held.end();
                   found != held.end()) {
            values[i.to] = found->second;
        } else {
            if (i.op == OP_INPUT) input(static_cast<int>(i.value), slots[i.to], i.integer);
            emit_arithmetic(g, vec, i, slots[i.to], {values[i.a], values[i.b], values[i.c], values[i.d]});
            values[i.to] = slots[i.to];
        }
    }
}

}  // namespace dnnlx

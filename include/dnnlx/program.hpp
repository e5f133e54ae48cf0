// Lane-wise programs, as dnnlx/_core/program.pyx builds them, and the epilogue that ends every kernel.
#pragma once

#include <string>
#include <vector>

#include "kernel.hpp"

namespace dnnlx {

// program.pyx gives the meaning of each.
enum Op {
    OP_INPUT,
    OP_CONSTANT,
    OP_OUTPUT,
    OP_ADD,
    OP_SUB,
    OP_MUL,
    OP_DIV,
    OP_FMA,
    OP_MIN,
    OP_MAX,
    OP_ABS,
    OP_SQRT,
    OP_ROUND,
    OP_POW2,
    OP_EXPONENT,
    OP_IF_LESS,
    OP_IF_EQUAL,
    OP_TO_FLOAT,
    OP_SHIFT_LEFT,
    OP_SHIFT_RIGHT,
    OP_ROUGH_RSQRT,
};

struct Instruction {
    Op op;
    bool integer;  // the result is int32 (for an output: the value is)
    int to, a, b, c, d;
    double value;  // a constant, a shift, or the number of an input or output
};

// Python hands instructions over as their bytes, which is many times quicker than field by field.
struct Code : std::vector<Instruction> {
    Code() = default;
    Code(const std::string& bytes) : vector(bytes.size() / sizeof(Instruction)) {
        bytes.copy(reinterpret_cast<char*>(data()), bytes.size());
    }
};

struct Program {
    Code code;
    int slots;
};

// Which element of an operand goes with row m and column n of a kernel call.
enum Spread {
    SCALAR,      // [0]
    PER_COLUMN,  // [Output::column + n]
    PER_ROW,     // [Output::row + m]
    PER_CALL,    // [Output::row]
    FULL,        // the same index as the result
};

struct Operand {
    Type type;
    Spread spread;
};

constexpr size_t LONGEST_EPILOGUE = 24;  // instructions; a longer program runs in a loop over a tile's rows
// Cache lines that streaming stores may leave half filled. With more, Zen 3 takes up to seven times as long.
constexpr int MOST_OPEN_LINES = 8;

// Input 0 of the program is the sum, in slot 0; input i + 1 is operand i. Its one output is rounded and saturated.
struct EpilogueSpec {
    Program program;
    std::vector<Operand> operands;
    Type sum_type;  // F32, F64 or S32
    Type dst_type;
    int64_t row_stride;           // of the result, in elements; its columns are adjacent
    int64_t block, block_stride;  // if not 0, only so many columns are adjacent: a power of two, and whole vectors
    bool stream;                  // whole vectors are aligned and bypass the cache
};

// Row m and column n of a call go to dst[offset + m * row_stride + n], or with blocks to
// dst[offset + m * row_stride + n / block * block_stride + n % block].
struct Output {
    void* dst;
    const void* const* operands;
    int64_t offset, row, column;
};

}  // namespace dnnlx

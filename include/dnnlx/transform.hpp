// Maps a small tile of points to another, one axis at a time, for every column: Winograd's transforms and packing.
#pragma once

#include "program.hpp"

namespace dnnlx {

struct TransformAxis {
    int inputs, outputs;
    Program program;
};

// Points are numbered in row-major order over the axes. A point's columns are adjacent.
struct TransformSpec {
    Type src_type;
    std::vector<TransformAxis> axes;
    int64_t src_point_stride;  // in bytes; 0 means TransformArgs::src_offsets
    int64_t dst_point_stride;  // in elements; 0 means TransformArgs::dst_offsets
    int tail;                  // a call's columns are whole vectors, or those and so many more; -1 means any
    bool measure;              // sets *TransformArgs::magnitude
    bool halves;  // a column is two int16, or from U16 two bytes, which linear programs map alike and within range
    int64_t src_ahead, dst_ahead;  // if not 0, each load or store fetches what lies this many bytes further on
    EpilogueSpec epilogue;
};

struct TransformArgs {
    const char* src;
    const int64_t* src_offsets;  // in bytes
    const int64_t* dst_offsets;  // in elements; a negative one drops the point
    int64_t n;
    uint32_t* magnitude;  // the bits of the largest float32 |input|, NaN counting as largest
    Output output;
};

Kernel make_kernel(Isa isa, const TransformSpec& spec);

}  // namespace dnnlx

#include "dnnlx/transform.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// Runs the axis's program on every line of a [before][axis][after] tile.
void apply(const TransformAxis& axis, Type real, int before, int after, int n, const Lanes* from, Lanes* to) {
    const size_t bytes = static_cast<size_t>(n) * size_of(real);
    const auto copy = [&](Lanes& target, const Lanes& source) {
        std::copy_n(reinterpret_cast<const char*>(&source), bytes, reinterpret_cast<char*>(&target));
    };
    for (int b = 0; b < before; ++b) {
        for (int a = 0; a < after; ++a) {
            const auto get = [&](int i, Lanes& lanes, Type) { copy(lanes, from[(b * axis.inputs + i) * after + a]); };
            const auto put = [&](int o, Lanes& lanes, Type) { copy(to[(b * axis.outputs + o) * after + a], lanes); };
            evaluate(axis.program, real, n, std::cref(get), std::cref(put));
        }
    }
}

// Two values as low + 65536 * high, with low signed: a linear map then acts on both at once.
uint32_t borrow(uint32_t pair) { return (pair & 0x8000) << 1; }
uint32_t joined(uint32_t pair, Type type) { return type == U16 ? pair + (pair >> 8) * 0xff00 : pair - borrow(pair); }

void transform(const TransformArgs& args, const TransformSpec& s) {
    const Type lane_type = s.epilogue.sum_type;
    int points = 1, most = 1;
    for (const auto& axis : s.axes) points *= axis.inputs, most *= std::max(axis.inputs, axis.outputs);
    thread_local std::vector<Lanes> room;
    room.resize(std::max<size_t>(room.size(), 2 * most));
    uint32_t magnitude = 0;
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        Lanes *tile = room.data(), *next = tile + most;
        for (int p = 0; p < points; ++p) {
            const char* from = args.src + (s.src_point_stride ? p * s.src_point_stride : args.src_offsets[p]);
            load(tile[p], lane_type, from + column * size_of(s.src_type), s.src_type, n);
            for (int j = 0; s.halves && j < n; ++j) tile[p].s32[j] = joined(tile[p].s32[j], s.src_type);
            for (int j = 0; s.measure && j < n; ++j)
                magnitude = std::max(magnitude, tile[p].as<uint32_t>()[j] & ~0u >> 1);
        }
        int before = points, after = 1;
        for (auto axis = s.axes.rbegin(); axis != s.axes.rend(); ++axis) {
            before /= axis->inputs;
            apply(*axis, lane_type == F64 ? F64 : F32, before, after, n, tile, next);
            after *= axis->outputs;
            std::swap(tile, next);
        }
        for (int p = 0; p < after; ++p) {
            const int64_t place = s.dst_point_stride ? p * s.dst_point_stride : args.dst_offsets[p];
            for (int j = 0; s.halves && j < n; ++j) tile[p].as<uint32_t>()[j] += borrow(tile[p].s32[j]);
            Output output = args.output;
            output.offset += place;
            if (place >= 0) finish(s.epilogue, output, 0, column, tile[p], n);
        }
    }
    if (s.measure) *args.magnitude = magnitude;
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const TransformSpec& spec) { return generated_or_portable(isa, spec, portable::transform); }

}  // namespace dnnlx

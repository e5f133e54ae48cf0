// How resampling's sums reach memory.
#pragma once

#include "dnnlx/resample.hpp"
#include "epilogue.hpp"
#include "fixed_vec.hpp"

namespace dnnlx {

// `Vectors` is Vec or FixedVec. A tile goes to `row`, at `position` + `column`.
template <class Vectors>
struct ResampleResults {
    Generator& g;
    Vectors& vec;
    const ResampleSpec& s;
    const Address& row;
    const Gpr &position, &column;

    // Into `spare`.
    void load_address() const {
        const Generator::Scope scope(g);
        const Gpr index = g.gpr();
        g.mov(index, s.epilogue.row_stride);
        g.imul(index, row);
        g.add(index, g.arg(offsetof(ResampleArgs, output.offset)));
        g.add(index, position);
        g.add(index, column);
        g.mov(g.spare, g.arg(offsetof(ResampleArgs, output.dst)));
        g.lea(g.spare, g.ptr[g.spare + index * size_of(s.epilogue.dst_type)]);
    }

    // Only a tile that is aligned can bypass the cache.
    void store(const Tile& sums, bool may_stream = true) const {
        const int64_t row_bytes = s.epilogue.row_stride * size_of(s.epilogue.dst_type);
        const auto emit = [&](const EpilogueSpec& desc) {
            const Generator::Scope scope(g);
            if constexpr (std::is_same_v<Vectors, FixedVec>) {
                load_address();
                const Gpr to = g.fetch(g.spare);
                for (int m = 0; m < sums.rows; ++m) vec.store(to + m * row_bytes, sums, m, desc.dst_type, desc.stream);
            } else if (desc.program.code.empty()) {
                store_integers(sums, row_bytes, desc.stream);
            } else {
                Epilogue epilogue(g, vec, desc, offsetof(ResampleArgs, output), row, column);
                g.add(epilogue.offset, position);
                epilogue.store(sums);
            }
        };
        EpilogueSpec cached = s.epilogue;
        cached.stream = false;
        Label unaligned, done;
        const int alignment = vec.wide ? vec.lanes * size_of(s.epilogue.dst_type) : g.vector_bytes;
        if (s.epilogue.stream && may_stream && (sums.rows == 1 || row_bytes % alignment == 0)) {
            load_address();
            g.test(g.spare, alignment - 1);
            g.jnz(unaligned);
            emit(s.epilogue);
            g.jmp(done);
        }
        g.L(unaligned);
        emit(cached);
        g.L(done);
    }

    // Packing saturates, and a sum that is too low converts to the lowest int32: only the top of int32 needs a clamp.
    void store_integers(const Tile& sums, int64_t row_bytes, bool stream) const {
        const Type type = s.epilogue.dst_type;
        const int whole = sums.vectors - sums.tail;
        load_address();
        const Gpr to = g.fetch(g.spare);
        for (int m = 0; m < sums.rows; ++m) {
            for (int v = 0; v < sums.vectors; ++v) {
                const RegExp at = to + m * row_bytes + v * g.vector_bytes / 2;
                const Reg& r = sums(m, v);
                const Xbyak::Xmm half(g.isa < AVX512 ? Reg::XMM : Reg::YMM, r.getIdx());
                if (!vec.wide) g.vcvtps2dq(r, r);
                if (v >= (vec.wide ? whole : whole / 2 * 2)) {
                    vec.store(at, r, type, !vec.wide, sums.is_tail(v));
                } else if (vec.wide) {
                    vec.min(r, r, vec.real(INT32_MAX));
                    g.vcvtpd2dq(half, r);
                    stream ? g.vmovntps(g.ptr[at], half) : g.vmovups(g.ptr[at], half);
                } else if (v % 2) {
                    vec.store_packed(at - g.vector_bytes / 2, {sums(m, v - 1), r}, type, true, stream);
                }
            }
        }
        g.streamed |= stream;
    }
};

}  // namespace dnnlx

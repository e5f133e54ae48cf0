#include "transpose.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace dnnlx {
namespace {

constexpr int PIECE = 16, LINE = 64, PLANES_AHEAD = 256, CROWDED_STRIDE = PAGE / 4, SHORT_PLANE = 1024;  // bytes
constexpr int LATER_PLANE = 32;

Xbyak::Xmm sized(const Xbyak::Xmm& r, int bytes) {
    return Xbyak::Xmm(r.getIdx(), bytes == 64 ? Reg::ZMM : bytes == 32 ? Reg::YMM : Reg::XMM, 8 * bytes);
}

}  // namespace

Sides::Sides(const ReorderSpec& s)
    : to_planes(std::abs(s.column_stride) < std::abs(s.epilogue.row_stride)),
      plane_stride(to_planes ? s.epilogue.row_stride * size_of(s.epilogue.dst_type)
                             : s.column_stride * size_of(s.src_type)),
      pixel_stride(to_planes ? s.column_stride * size_of(s.src_type)
                             : s.epilogue.row_stride * size_of(s.epilogue.dst_type)),
      stretch_unit(plane_stride % CROWDED_STRIDE ? 1 : LINE / size_of(to_planes ? s.epilogue.dst_type : s.src_type)),
      channel_count(to_planes ? offsetof(ReorderArgs, m) : offsetof(ReorderArgs, n)),
      pixel_count(to_planes ? offsetof(ReorderArgs, n) : offsetof(ReorderArgs, m)) {}

int Sides::stretch(int lanes) const {
    const auto vectors = std::clamp<int64_t>(STRETCH_BYTES / (lanes * std::abs(pixel_stride) + 1), 1, 64);
    return (lanes * static_cast<int>(vectors) + stretch_unit - 1) / stretch_unit * stretch_unit;
}

int64_t Sides::plane_ahead(int usual) const {
    return !to_planes && std::abs(plane_stride) <= SHORT_PLANE ? LATER_PLANE * plane_stride : usual;
}

BitTranspose::BitTranspose(Generator& g, const ReorderSpec& s)
    : Sides(s),
      g(g),
      size(size_of(s.src_type)),
      short_pixels(size < pixel_stride && pixel_stride < PIECE),
      channels(static_cast<int>(short_pixels ? pixel_stride : PIECE) / size),
      registers(2 << (31 - __builtin_clz(channels - 1))),
      ahead(g.variable()) {}

void BitTranspose::emit(Label& done) {
    Label too_small;
    g.cmp(g.arg(channel_count), channels);
    short_pixels ? g.jne(too_small) : g.jl(too_small);
    for (int width = g.vector_bytes; width >= PIECE; width /= 2) {
        Label narrower;
        g.cmp(g.arg(pixel_count), width / size);
        g.jl(narrower);
        sweep(width);
        g.jmp(done);
        g.L(narrower);
    }
    g.L(too_small);
}

// The last block overlaps the one before it, so nothing needs a mask. The pointers end where they began.
void BitTranspose::along(const Address& count, int step, const Strides& strides, const std::function<void()>& body) {
    const Generator::Scope scope(g);
    const Gpr left = g.fetch(count), turn = g.gpr();
    const auto move_on = [&] {
        for (const auto& [pointer, stride] : strides) {
            g.mov(g.spare, stride);
            g.imul(g.spare, turn);
            g.add(pointer, g.spare);
        }
    };
    Label first;
    g.sub(left, step);
    g.jmp(first);
    const Label again = g.L();
    g.mov(turn, step);
    g.cmp(left, turn);
    g.cmovl(turn, left);
    g.sub(left, turn);
    move_on();
    g.L(first);
    body();
    g.test(left, left);
    g.jnz(again);
    g.mov(turn, step);
    g.sub(turn, count);
    move_on();
}

void BitTranspose::sweep(int width) {
    const Generator::Scope scope(g);
    const Gpr src = g.fetch(g.arg(offsetof(ReorderArgs, src)));
    const Gpr dst = g.fetch(g.arg(offsetof(ReorderArgs, output.offset)));
    g.imul(dst, dst, size);
    g.add(dst, g.arg(offsetof(ReorderArgs, output.dst)));
    const Gpr planes = to_planes ? dst : src, pixels = to_planes ? src : dst;
    const int lanes = width / size;
    const auto over_pixels = [&](const Address& count) {
        along(count, lanes, {{planes, size}, {pixels, pixel_stride}}, [&] { block(width, planes, pixels); });
    };
    if (short_pixels) return over_pixels(g.arg(pixel_count));
    const int stretch = Sides::stretch(lanes);
    const Address length = g.variable();
    const Gpr left = g.fetch(g.arg(pixel_count));
    const Label again = g.L();
    g.mov(g.spare, stretch);
    g.cmp(left, stretch + lanes);
    g.cmovl(g.spare, left);
    g.mov(length, g.spare);
    Label unknown;
    g.mov(ahead, 0);
    g.jl(unknown);
    g.cmp(g.arg(channel_count), static_cast<int>(pixel_stride / size));
    g.jne(unknown);
    g.mov(ahead, pixels);
    g.advance(ahead, stretch * pixel_stride);
    g.L(unknown);
    along(g.arg(channel_count), channels, {{planes, plane_stride}, {pixels, size}}, [&] { over_pixels(length); });
    g.advance(planes, stretch * size);
    g.advance(pixels, stretch * pixel_stride);
    g.sub(left, length);
    g.jnz(again);
}

void BitTranspose::block(int width, const Gpr& planes, const Gpr& pixels) {
    const Generator::Scope scope(g);
    if (!short_pixels) look_ahead(registers * width);
    Regs regs;
    for (int r = 0; r < registers; ++r) regs.push_back(sized(g.reg(), width));
    to_planes ? move_pixels(regs, pixels) : move_planes(regs, planes);
    if (to_planes) sort_pieces(regs);
    transpose(regs);
    if (!to_planes) sort_pieces(regs);
    to_planes ? move_planes(regs, planes) : move_pixels(regs, pixels);
}

void BitTranspose::look_ahead(int bytes) {
    Label done;
    g.mov(g.spare, ahead);
    g.test(g.spare, g.spare);
    g.jz(done);
    for (int byte = 0; byte < bytes; byte += LINE)
        to_planes ? g.prefetcht0(g.ptr[g.spare + byte]) : g.prefetchw(g.ptr[g.spare + byte]);
    g.add(ahead, bytes);
    g.L(done);
}

void BitTranspose::move_planes(const Regs& regs, const Gpr& planes) {
    g.mov(g.spare, planes);
    const Generator::Scope scope(g);
    const Gpr step = g.gpr();
    g.mov(step, plane_stride);
    for (int c = 0; c < channels; ++c) {
        to_planes ? g.vmovups(g.ptr[g.spare], regs[c]) : g.vmovups(regs[c], g.ptr[g.spare]);
        g.prefetcht1(g.ptr[g.spare + plane_ahead(PLANES_AHEAD)]);
        g.add(g.spare, step);
    }
}

// Pieces of short pixels may overlap, so they are stored in order. The last is stored in part, or loaded from earlier.
void BitTranspose::move_pixels(const Regs& regs, const Gpr& pixels) {
    const int pieces = regs[0].getBit() / 8 / PIECE * registers;
    const int64_t step = PIECE / size / registers * pixel_stride;
    const bool evex = g.isa >= AVX512;
    for (int i = 0; i < pieces; ++i) {
        const Xbyak::Xmm& r = regs[i % registers];
        const Reg whole(r.getIdx(), r.getKind(), r.getBit());
        const auto lane = static_cast<uint8_t>(i / registers);
        const bool ends_early = channels < registers && i == pieces - 1;
        const Address at = g.ptr[pixels + i * step - (ends_early ? PIECE - step : 0)];
        const auto move_lane = [&](const Xbyak::Operand& piece) {
            if (to_planes)
                return evex ? g.vinsertf32x4(whole, whole, piece, lane) : g.vinsertf128(whole, whole, piece, 1);
            evex ? g.vextractf32x4(piece, whole, lane) : g.vextractf128(piece, whole, 1);
        };
        if (ends_early && !to_planes) {
            if (lane) move_lane(sized(r, PIECE));
            Vec(g, false).store_bytes(pixels + i * step, whole, static_cast<int>(step));
        } else if (lane) {
            move_lane(at);
        } else {
            to_planes ? g.vmovups(sized(r, PIECE), at) : g.vmovups(at, sized(r, PIECE));
        }
    }
}

// Between the order of memory and one in which a piece has `registers` units, one for each channel.
void BitTranspose::sort_pieces(const Regs& regs) {
    const int unit = PIECE / registers, used = unit * channels, last_lane = regs[0].getBit() / 8 / PIECE - 1;
    for (int r = 0; r < registers && short_pixels; ++r) {
        std::vector<uint8_t> order(g.vector_bytes);
        for (int lane = 0; lane <= last_lane; ++lane) {
            const int early = r == registers - 1 && lane == last_lane ? PIECE - used : 0;
            for (int sorted = 0; sorted < used; ++sorted) {
                const int stored = (sorted % unit / size * channels + sorted / unit) * size + sorted % size;
                order[lane * PIECE + (to_planes ? sorted : stored)] = to_planes ? stored + early : sorted;
            }
        }
        std::vector<uint32_t> words(order.size() / 4);
        std::memcpy(words.data(), order.data(), order.size());
        g.vpshufb(regs[r], regs[r], g.constant(words));
    }
}

// Within each piece. Each round interleaves the first half of the registers with the second.
void BitTranspose::transpose(Regs& regs) {
    const int unit = PIECE / registers, half = registers / 2;
    const auto interleave = [&](const Xbyak::Xmm& to, const Xbyak::Xmm& a, const Xbyak::Operand& b, bool high) {
        if (unit == 1) return high ? g.vpunpckhbw(to, a, b) : g.vpunpcklbw(to, a, b);
        if (unit == 2) return high ? g.vpunpckhwd(to, a, b) : g.vpunpcklwd(to, a, b);
        if (unit == 4) return high ? g.vunpckhps(to, a, b) : g.vunpcklps(to, a, b);
        high ? g.vunpckhpd(to, a, b) : g.vunpcklpd(to, a, b);
    };
    const bool spills = !g.free_regs();
    const Address spilled = g.ptr[g.local(g.vector_bytes)];
    Xbyak::Xmm extra = spills ? regs[0] : sized(g.reg(), regs[0].getBit() / 8);
    for (int round = 1; round < registers; round *= 2) {
        Regs next;
        for (int i = 0; i < half; ++i) {
            const Xbyak::Xmm a = regs[i], b = regs[half + i];
            if (spills) g.vmovups(spilled, extra = b);
            for (const bool high : {false, true}) {
                next.push_back(high ? a : extra);
                spills ? interleave(next.back(), a, spilled, high) : interleave(next.back(), a, b, high);
            }
            extra = b;
        }
        regs = next;
    }
}

}  // namespace dnnlx

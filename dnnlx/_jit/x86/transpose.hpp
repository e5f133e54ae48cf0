// Transposes that only move bits, at the full width of a vector for elements of any size.
#pragma once

#include "dnnlx/reorder.hpp"
#include "vec.hpp"

namespace dnnlx {

// Of a transpose. The side with the longer stride is taken for planes, one for each channel, and the other for pixels.
struct Sides {
    static constexpr int STRETCH_BYTES = 16 << 10;

    explicit Sides(const ReorderSpec& spec);

    // So many pixels stay in L1 while their channels take turns, so that few planes are open at once.
    int stretch(int lanes) const;

    // From a place in a plane to what should be prefetched: `usual` bytes on, or in a later one if they are short.
    int64_t plane_ahead(int usual) const;

    const bool to_planes;
    const int64_t plane_stride, pixel_stride;  // in bytes
    const int stretch_unit;                    // a cache line of each plane, if they share sets of L1
    const size_t channel_count, pixel_count;   // offsets in the arguments
};

// Planes move as whole vectors and pixels in pieces of 16 bytes, so that no shuffle has to cross that boundary.
// A piece holds some channels of one pixel, or else several short pixels.
class BitTranspose : Sides {
  public:
    BitTranspose(Generator& g, const ReorderSpec& spec);

    // Emits the work and then a jump to `done`. A call that is smaller than a block falls through.
    void emit(Label& done);

  private:
    using Regs = std::vector<Xbyak::Xmm>;
    using Strides = std::vector<std::pair<Gpr, int64_t>>;  // pointers, and the bytes that each moves for one of a count

    void along(const Address& count, int step, const Strides& strides, const std::function<void()>& body);
    void sweep(int width);
    void block(int width, const Gpr& planes, const Gpr& pixels);
    void look_ahead(int bytes);
    void move_planes(const Regs& regs, const Gpr& planes);
    void move_pixels(const Regs& regs, const Gpr& pixels);
    void sort_pieces(const Regs& regs);
    void transpose(Regs& regs);

    Generator& g;
    const int size;
    const bool short_pixels;  // they are adjacent, and shorter than a piece
    const int channels;       // of a block
    const int registers;      // the next power of two
    const Address ahead;      // what to prefetch of the next stretch, if there is one and it has no gaps
};

}  // namespace dnnlx

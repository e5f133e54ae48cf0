// The frame of the pooling kernels: loops over slices, lines and blocks, and the moving of cells between lanes.
#pragma once

#include "pool_reducer.hpp"

namespace dnnlx {

// A block first reduces whole vectors of the source ("chunks") over the line's taps, and then picks each result's
// sources out of them. Element e of either is channel e % width of pixel e / width.
class PoolBlocks : public Reducer {
  protected:
    using Chunks = std::map<int, Reg>;
    using Lanes = std::vector<int>;
    using Regs = std::vector<Reg>;
    static constexpr int ABSENT = -1, UNUSED = -2;  // in place of a lane's source: it must be 0, or may be anything

    // Neighbouring results, with their sources counted from the first. Blocks that are equal share their code.
    struct Block {
        std::vector<PoolRow::Range> sources;
        std::vector<int64_t> divisors;  // of each result, or for SHARES of each source
        int64_t readable = 0;           // elements, if pixels are packed into the lanes

        bool operator==(const Block& b) const {
            return sources == b.sources && divisors == b.divisors && readable == b.readable;
        }
    };

    PoolBlocks(Isa isa, const PoolSpec& spec)
        : Reducer(isa, spec.epilogue.sum_type, spec.kind != MAXIMA && spec.kind != PLACES), s(spec) {}

    // Emits the kernel. `compute` fills in the registers of a block's results.
    void emit(const std::function<void(Tile&)>& compute);

    Address field(size_t offset) const { return qword[line + offset]; }
    // The block's first element at the line's first tap, in the array whose pointer is the argument at `array`.
    Gpr corner(size_t array, size_t offset, int64_t pitch, Type type);
    // Emits `body(src, first)` for the first tap of the line, and in a loop for the others. If given, `other` moves by
    // the strides of the places times `scale`.
    void for_taps(const std::function<void(const Gpr&, bool)>& body, const Gpr& other = Gpr(), int scale = 0);

    Chunks take_chunks(const Tile& results);
    void load_chunk(const Reg& to, const Gpr& at, int c, int64_t pitch, Type type, bool as_integers = false);
    // Takes a register for each result vector r and emits `body(r, it)`, giving back the chunks as they fall idle.
    void along_row(Tile& results, std::vector<Chunks> chunks, const std::function<void(int, const Reg&)>& body);
    // For each tap along the row, the element that each lane of result vector r takes.
    std::vector<Lanes> picks(int r) const;
    // Returns `to`, or the chunk that already holds these lanes.
    Reg pick(const Reg& to, const Chunks& chunks, const Lanes& lanes);
    // Combines the picks of result vector r.
    void reduce_row(const Reg& to, const Chunks& chunks, int r);
    void merge(const Reg& acc, const Reg& x) {
        s.packed != s.type ? vec.max_packed(acc, x, s.packed) : combine(acc, x);
    }

    // A constant with value(e) for each element e of vector v, as a float or as an integer in each 32 bits.
    Address by_element(int v, const std::function<double(int)>& value, bool whole = false);

    const PoolSpec& s;
    const Type real = s.epilogue.sum_type;
    const Gpr line = gpr(), source = gpr(), pixel = gpr(), column = gpr();
    Block b;
    int width = 0, tail = 0;  // of the block: elements in a pixel, and lanes of a chunk that ends early

  private:
    int64_t describe(int64_t first, Block& block) const;
    void row_of_blocks(const std::function<void(Tile&)>& compute);
    void block(int channels, const std::function<void(Tile&)>& compute);
    void store(const Tile& results, const EpilogueDesc& desc);
};

Kernel generate_routing(Isa isa, const PoolSpec& spec);  // for PLACES and ROUTES

}  // namespace dnnlx

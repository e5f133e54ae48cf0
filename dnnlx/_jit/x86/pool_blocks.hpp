// The frame of the pooling kernels: loops over slices, lines and blocks, and the moving of cells between lanes.
#pragma once

#include <set>

#include "pool_reducer.hpp"

namespace dnnlx {

// A block loads whole vectors of the source ("chunks"), and picks each result's sources out of them.
// Element e of either is channel e % width of pixel e / width.
class PoolBlocks : public Reducer {
  protected:
    using Chunks = std::map<int, Reg>;
    using Lanes = std::vector<int>;
    using Regs = std::vector<Reg>;
    using Ranges = std::vector<PoolRow::Range>;
    static constexpr int ABSENT = -1, UNUSED = -2;  // in place of a lane's source: it must be 0, or may be anything

    // Neighbouring results, with their sources counted from the first. Blocks that are equal share their code.
    struct Block {
        Ranges sources;
        std::vector<int64_t> divisors;  // of each result, or for SHARES of each source
        int64_t readable = 0;           // elements, if pixels are packed into the lanes
        // For ROUTES: the windows over each cell that it stores, counted from `behind` before its own; where the first
        // of those cells is, and where its first window starts.
        Ranges targets;
        int64_t behind = 0, settled = 0, start = 0;

        auto members() const { return std::tie(sources, divisors, readable, targets, settled, start); }
    };

    PoolBlocks(Isa isa, const PoolSpec& spec) : Reducer(isa, spec.epilogue.sum_type, spec.kind), s(spec) {}

    // Emits the kernel. `compute` makes a block, given the shape of its steps.
    void emit(const std::function<void(Tile&)>& compute);

    Address field(size_t offset) const { return qword[line + offset]; }
    // The block's first element, `pixels` past `offset` in the array that the argument at `array` points to.
    Gpr corner(size_t array, const Address& offset, const Address& pixels, int itemsize);
    // Emits `body(src, first)` in a loop over the line's taps, and but for ROUTES once more for the first.
    void for_taps(const std::function<void(const Gpr&, bool)>& body, bool reads = true);
    // Emits `body` with an epilogue `pixels` past any `offset`; if that streams, then again for an unaligned result.
    void for_alignments(const Address& pixels, const Address* offset, const std::function<void(Epilogue&)>& body);

    void fetch_ahead(const RegExp& at, int tensor);
    void load_chunk(const Reg& to, const Gpr& src, int c, bool as_integers = false);
    // For each tap along the row, the element that each lane of vector r takes. If not `once`, short ranges repeat.
    std::vector<Lanes> picks(int r, const Ranges& ranges, bool once) const;
    std::set<int> chunks_of(const Lanes& lanes) const;
    // Returns `to`, or the chunk that already holds these lanes.
    Reg pick(const Reg& to, const Chunks& chunks, const Lanes& lanes);

    // A constant with value(e) for each element e of vector v, as a float or as an integer in each 32 bits.
    Address by_element(int v, const std::function<double(int)>& value, bool whole = false);

    const PoolSpec& s;
    const Type real = s.epilogue.sum_type;
    const Gpr line = gpr(), column = gpr(), table = gpr();
    const Address source = variable(), pixel = variable(), state = variable();
    Block b;
    int width = 0, tail = 0;  // of the block: elements in a pixel, and lanes of a chunk that ends early

  private:
    int64_t describe(int64_t first, Block& block) const;
    void row_of_blocks(const std::function<void(Tile&)>& compute);
    void block(int channels, const std::function<void(Tile&)>& compute);
};

Kernel generate_routing(Isa isa, const PoolSpec& spec);

}  // namespace dnnlx

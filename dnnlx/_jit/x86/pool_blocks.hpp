// The frame of the pooling kernels: loops over slices, lines and blocks, and the moving of cells between lanes.
#pragma once

#include <numeric>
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
        int64_t first = 0, origin = 0;  // its first step and first source, which do not count for that
        Ranges sources;
        std::vector<int64_t> divisors;  // of each result, or for SHARES of each source
        int64_t readable = 0;           // elements, if pixels are packed into the lanes
        // For ROUTES: where its first window starts, from its first cell; or if its steps are cells, the reverse.
        int64_t start = 0;
        // For ROUTES by windows: the window over each cell that it stores, and where the first of those cells is.
        Ranges targets;
        int64_t owned = 0;

        auto members() const { return std::tie(sources, divisors, readable, start, targets, owned); }
    };

    using Compute = std::function<void(Tile&)>;  // makes a block, given the shape of its steps

    // Along the row, in blocks of so many `pixels`. Passes take turns, block by block; this one starts `lag` turns
    // late.
    struct Pass {
        enum Reading { ITSELF, ITS_CELLS, ITS_WINDOWS } reads;
        int64_t begin, end;
        int pixels;
        Compute compute;
        int64_t lag = 0;

        int64_t blocks() const { return (end - begin + pixels - 1) / pixels; }
    };

    PoolBlocks(Isa isa, const PoolSpec& spec) : Reducer(isa, spec.epilogue.sum_type, spec.kind), s(spec) {}

    // Emits the kernel, with one pass for each line or with these.
    void emit(const Compute& compute);
    void emit(const std::vector<Pass>& passes);

    PoolRow::Range sources_of(const Pass& pass, int64_t step) const;
    Address field(size_t offset) const { return qword[line + offset]; }
    // The block's first element, `pixels` past `offset` in the array that the argument at `array` points to.
    Gpr corner(size_t array, const Address& offset, const Address& pixels, int itemsize);
    // Emits `body(src, first)` in a loop over the line's taps, and if it `reads` once more for the first.
    void for_taps(const std::function<void(const Gpr&, bool)>& body, bool reads = true);
    // Emits `body` with an epilogue `pixels` past any `offset`; if that streams, then again for calls that may not.
    void with_epilogue(const Address& pixels, const Address* offset, const std::function<void(Epilogue&)>& body);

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
    Address source = qword[rsp], pixel = source;  // variables of the pass: where its block reads and writes
    Block b;
    int width = 0, tail = 0;  // of the block: elements in a pixel, and lanes of a chunk that ends early

  private:
    Block describe(const Pass& pass, int64_t turn) const;
    void row_of_blocks(const std::vector<Pass>& passes);
    void repeat_turn(const std::vector<Pass>& passes, const std::vector<Block>& blocks, const std::vector<Block>& next,
                     int64_t count);
    void describe_targets(Block& block) const;
    void block(int channels, const Compute& compute);
};

Kernel generate_by_windows(Isa isa, const PoolSpec& spec);
Kernel generate_by_columns(Isa isa, const PoolSpec& spec);

}  // namespace dnnlx

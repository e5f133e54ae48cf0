// The epilogue, which turns sums into stored results.
#pragma once

#include "program.hpp"
#include "stages.hpp"

namespace dnnlx {

// A tile's rows may come in lines, which start `stride` elements apart in the result.
struct TileLines {
    int rows = INT32_MAX;
    int64_t stride = 0;
    bool paired = false;

    // Each vector holds two adjacent rows of the result, and the tail is one of them.
    static TileLines pairs(const Vec& vec) { return {1, vec.lanes, true}; }
};

// The result, or an operand that is laid out like it.
struct ResultSized {
    static constexpr int RESULT = -1;
    int operand;
    Type type;
};
// All of them but a streamed result, which must stay out of the cache.
std::vector<ResultSized> worth_prefetching(const EpilogueSpec& desc);
void prefetch_tile(Generator& g, const EpilogueSpec& desc, TileLines lines, const RegExp& at, Type type, int rows,
                   int columns);

// Holds registers until the enclosing scope ends.
class Epilogue {
  public:
    // `output` is the offset of an Output in the arguments; `row` and `column` give the position within the call.
    Epilogue(Generator& g, Vec& vec, const EpilogueSpec& desc, size_t output, const Xbyak::Operand& row,
             const Xbyak::Operand& column);

    // Keeps what later stores at the position's column share in registers, but for `reserved` ones. Lasts as long as
    // the scope.
    void hold(bool tail, int reserved);
    // Finishes one vector, m rows and n columns past the position. Overwrites `sum`.
    void store(const Reg& sum, int64_t m, int64_t n, bool tail);
    // If `rows` is given, it counts down the rows to store, from 1 or more, and may end the tile early.
    void store(const Tile& sums, const Gpr* rows = nullptr);
    // Whether that needs no loop over the stack, once so many more registers are `taken`. Such a loop moves `offset`.
    bool runs_in_registers(int taken) const;
    int temporaries() const;  // the registers that it then needs
    // One of several parts that together store a tile, for a short program.
    void store_part(const Tile& sums, int part, int parts);
    // The position's address in the tensor. May use `spare`.
    RegExp locate(ResultSized tensor);
    // Fetches a tile of each tensor that is worth it, `ahead` bytes of the result past the position.
    void prefetch(int rows, int columns, int64_t ahead = 0);
    // Moves the position along its row.
    void advance(int columns);
    void move_along(const Gpr& columns, int sign);

    // The index of the position in the result; a kernel may move it.
    const Gpr offset;
    TileLines lines;
    struct {
        int64_t m = 0, n = 0;
    } corner;  // moves what is stored and prefetched at no cost

  private:
    bool reads(Stage stage, Spread spread) const;
    int64_t place(int64_t m, int64_t n) const;
    RegExp address(const Gpr& base, const Gpr& index, int64_t more, Type type) const;
    void make_steady(int step, const Reg& to, int64_t n, bool tail);
    Stage whole() const { return {0, static_cast<int>(steps.size()) - 2}; }
    void hold(Stage stage, int64_t n, bool tail, int registers);
    void run(Stage stage, const Reg& value, int64_t m, int64_t n, bool tail);
    void store_values(const Tile& values, int first_row, int end);
    void store_spilled(const Tile& sums, const std::function<void()>& count_row);
    void load_operand(int number, const Reg& to, bool integer, int64_t m, int64_t n, bool tail);

    Generator& g;
    Vec& vec;
    const EpilogueSpec& desc;
    std::vector<Step> steps;
    std::vector<Reg> held;  // by step
    Gpr dst, operands, row_index, column_index;
};

}  // namespace dnnlx

// What the two generators of a maximum's gradient share: they read dy by windows, and store dx by rows of cells.
#pragma once

#include "pool_blocks.hpp"

namespace dnnlx {

class Router : public PoolBlocks {
  protected:
    using PoolBlocks::PoolBlocks;

    Address tap(size_t offset) const { return qword[table + offset]; }
    void skip_gap(const Label& to) { cmp(tap(offsetof(PoolTap, first)), 0), je(to); }

    // Where in its window each cell lies that vector r of the windows picks.
    Address places_picked(int r, const Lanes& lanes) {
        const auto place = [&](int e) { return lanes[e % vec.lanes] / width - b.start - e / width * s.row.stride; };
        return by_element(r, place, true);
    }

    // Where each cell of vector v lies in one window over it, given the place of the first cell in the first window.
    Address places_held(int v, const Lanes& windows, int64_t first) {
        const auto place = [&](int e) {
            const int window = windows[e % vec.lanes];
            return window < 0 ? INT32_MIN : first + e / width - window / width * s.row.stride;  // the first is no place
        };
        return by_element(v, place, true);
    }

    Gpr dy_corner(const Tile& windows) {
        if (windows.tail && !s.vectors) vec.set_tail(b.sources.size() * width % vec.lanes);
        return corner(offsetof(PoolArgs, dy), field(offsetof(PoolLine, dst)), pixel, size_of(s.dy_type));
    }

    void load_dy(const Reg& to, const Gpr& corner, const Tile& windows, int r) {
        const int v = r % windows.vectors;
        const int64_t in_run = v * vec.lanes * size_of(s.dy_type);
        const RegExp at = corner + r / windows.vectors * s.pitch * size_of(s.dy_type) + in_run;
        if (in_run % 64 == 0) fetch_ahead(at, 1);
        vec.load(to, at, s.dy_type, false, windows.is_tail(v));
    }

    // Vectors of a row of cells that are stored together, from vector v of pixel m.
    struct Part {
        Tile tile;
        int64_t m;
        int v, first;  // the last counts the vectors before it

        int count() const { return tile.rows * tile.vectors; }
    };

    // Of so many cells, each of `most` vectors or fewer.
    std::vector<Part> parts_of(int cells, int most) {
        const int rows = s.vectors ? cells : 1, columns = s.vectors ? width : cells * width;
        const int vectors = (columns + vec.lanes - 1) / vec.lanes, ragged = s.vectors ? tail : columns % vec.lanes;
        const int height = std::max(most / std::max(vectors, 1), 1);
        if (ragged && !s.vectors) vec.set_tail(ragged);
        std::vector<Part> parts;
        for (int m = 0; m < rows; m += height)
            for (int v = 0; v < vectors; v += most) {
                const Tile tile{
                    std::min(height, rows - m), std::min(most, vectors - v), ragged && v + most >= vectors, {}};
                parts.push_back({tile, m, v, m * vectors + v});
            }
        return parts;
    }

    // Moves the epilogue from `origin` to the tap's row.
    void start_row(Epilogue& epilogue) {
        mov(epilogue.offset, origin), add(epilogue.offset, tap(offsetof(PoolTap, dst)));
    }

    void store_cells(Epilogue& epilogue, const Part& part) {
        epilogue.corner = {part.m, part.v * vec.lanes};
        if (s.fetches) epilogue.prefetch(part.tile.rows, part.tile.vectors * vec.lanes, STORES_AHEAD);
        const bool stays = epilogue.runs_in_registers(0);
        epilogue.store(part.tile);
        if (!stays) start_row(epilogue);
    }

    static constexpr int STORES_AHEAD = 2048;  // bytes by which dx is fetched early, if it is far and does not stream
    const Address origin = variable();
};

}  // namespace dnnlx

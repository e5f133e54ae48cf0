// The gradient of a maximum, by columns whatever the spec: see x86/pool_columns.cpp.
#include <limits>

#include "pool.hpp"

namespace dnnlx::portable {
namespace {

template <class Lane>
class Columns {
  public:
    Columns(const PoolSpec& s, const PoolArgs& args, const PoolLine& line) : s(s), args(args), line(line) {}

    void run() {
        search();
        std::fill_n(sums, std::max(s.row.cells, s.row.end) * s.channels, 0);
        for_runs(0, s.row.windows, [&](int64_t first, int64_t column, int count) {
            Lanes room;
            const Lane* dy = read(room, args.dy, s.dy_type, line.dst + first * s.pitch + column, count);
            const int n = static_cast<int>(std::min<int64_t>(count, s.channels));
            for (int64_t j = first; j < first + count / n; ++j, dy += n) choose(j, column, dy, n);
        });
        spread();
    }

  private:
    template <class T>
    T* part(PoolPart number) const {
        return reinterpret_cast<T*>(args.state + s.state_part(number));
    }

    const Lane* read(Lanes& room, const char* tensor, Type type, int64_t at, int count) const {
        return view<Lane>(room, LANE_TYPE<Lane>, tensor + at * size_of(type), type, count);
    }

    // Calls take(pixel, column, count) for runs of adjacent elements: whole packed pixels, or part of one.
    template <class Take>
    void for_runs(int64_t first, int64_t end, Take take) const {
        const int64_t most = s.vectors ? 1 : std::max<int64_t>(RUN / s.channels, 1);
        for (int64_t pixel = first; pixel < end; pixel += most)
            for (int64_t c = 0; c < s.channels; c += RUN)
                take(pixel, c, static_cast<int>(std::min(most, end - pixel)) * run_length(c, s.channels));
    }

    void search() {
        std::fill_n(maxima, s.row.cells * s.channels, -std::numeric_limits<Lane>::infinity());
        std::fill_n(rows, s.row.cells * s.channels, 0);
        Row here = 0;
        for_taps(s, line, [&](int64_t offset, const char* entry) {
            if (reinterpret_cast<const PoolTap*>(entry)->first)
                for_runs(0, s.row.cells, [&](int64_t pixel, int64_t column, int count) {
                    Lanes room;
                    const Lane* x = read(room, args.src, s.type, offset + pixel * s.pitch + column, count);
                    const int64_t e = pixel * s.channels + column;
                    each(count, [x, here, most = maxima + e, row = rows + e](int j) {
                        const Row before = row[j];
                        row[j] = beats(x[j], most[j]) ? here : before;
                    });
                    raise(maxima + e, x, count);
                });
            ++here;
        });
    }

    // Adds the window's dy to the column with the greatest maximum, of those the first row, and of those the first.
    void choose(int64_t window, int64_t column, const Lane* dy, int n) {
        const auto [low, high] = s.row.cells_of(window);
        const auto at = [&](int64_t cell) { return cell * s.channels + column; };
        Lane all_best[RUN], *best = all_best;
        Row all_rows[RUN], all_places[RUN], *row = all_rows, *place = all_places;
        each(n, [=, most = maxima + at(low), its = rows + at(low)](int c) {
            best[c] = most[c], row[c] = its[c], place[c] = 0;
        });
        for (Row here = 1; here < high - low; ++here)
            each(n, [=, most = maxima + at(low + here), its = rows + at(low + here)](int c) {
                const Lane x = most[c], top = best[c];
                const Row candidate = its[c], so_far = row[c], before = place[c];
                const bool greater = beats(x, top), less = beats(top, x), earlier = candidate < so_far;
                const bool wins = greater | (!less & earlier);
                best[c] = wins ? x : top, row[c] = wins ? candidate : so_far, place[c] = wins ? here : before;
            });
        if (n == 1) return void(sums[at(low + place[0])] += dy[0]);
        for (Row here = 0; here < high - low; ++here)
            each(n, [=, sum = sums + at(low + here)](int c) {
                const Lane amount = dy[c];
                sum[c] += place[c] == here ? amount : 0;
            });
    }

    void spread() {
        Row here = 0;
        for_taps(s, line, [&](int64_t, const char* entry) {
            const PoolTap& tap = *reinterpret_cast<const PoolTap*>(entry);
            Lane* waiting = part<Lane>(WAITING) + tap.state / static_cast<int64_t>(sizeof(Lane));
            Output output = args.output;
            output.offset += tap.dst;
            for_runs(s.row.first, s.row.end, [&](int64_t pixel, int64_t column, int count) {
                const int64_t e = pixel * s.channels + column;
                Lanes lanes;
                Lane* dx = lanes.as<Lane>();
                each(count, [dx, here, sum = sums + e, row = rows + e](int j) {
                    const Lane amount = sum[j];
                    dx[j] = row[j] == here ? amount : 0;
                });
                if (tap.first && tap.first != &line) each(count, [=](int j) { dx[j] += waiting[e + j]; });
                if (tap.last == &line) return finish(s.epilogue, output, pixel, column, lanes, count);
                if (tap.first) std::copy_n(dx, count, waiting + e);
            });
            ++here;
        });
    }

    using Row = std::conditional_t<sizeof(Lane) == 8, int64_t, int32_t>;

    const PoolSpec& s;
    const PoolArgs& args;
    const PoolLine& line;
    Lane *const maxima = part<Lane>(KEYS), *const sums = part<Lane>(AMOUNTS);  // the second are by columns here
    Row* const rows = part<Row>(ROWS);
};

}  // namespace

void route_lines(const PoolSpec& s, PoolArgs args) {
    for_lines(s, args, [&](const PoolLine& line) {
        s.epilogue.sum_type == F32 ? Columns<float>(s, args, line).run() : Columns<double>(s, args, line).run();
    });
}

}  // namespace dnnlx::portable

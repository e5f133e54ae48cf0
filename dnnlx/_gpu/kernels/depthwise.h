// The depthwise kernel. A thread has four channels of IMAGES x TILE_H x TILE_W grid points. For each channel it gathers
// the bytes under four taps of a row into a word, which is then one dot product for each output row that it touches.
// A tile is longer than 1 only along axes whose taps are adjacent.

#define WORDS (PHASES * OC_PADDED / 4)
#define VOLUMES (WORDS / POINT_WORDS)  // of an image
#define TILES_H CEIL_DIV(GRID_H, TILE_H)
#define TILES_W CEIL_DIV(GRID_W, TILE_W)
#define ROWS ((TILE_H - 1) * STRIDE_H + BAND)
#define COLUMNS ((TILE_W - 1) * STRIDE_W + TAPS_W)
#define ROW_WORDS (TAPS_W_PADDED / 4)

FN uint slot_group(uint slot) { return 0; }
FN uint slot_column(uint slot) { return slot; }
FN INDEX packed_at(uint slot, uint k) { return ((INDEX)(k / 4) * 4 * WORDS + slot) * 4; }

// The input under a row of the tile. `under_taps` gives each channel's word from column `first` on; bytes past the
// first `count` meet zero weights.
#if X_VECTOR >= 4
typedef struct {
    uint point[COLUMNS];
} Row;

FN Row load_row(Args a, Point corner, int d, int h, uint c) {
    Row row;
    EACH(i, COLUMNS) row.point[i] = load_word(a, source_of(corner, d, h, TAP_OFFSET(W, i)), c);
    return row;
}

FN Chunk under_taps(const Row* row, int first, int count) { return transpose(row->point + first, count); }
#else
#define SKEW (ORIGIN_W & (X_POINTS - 1))  // the points that aligned loads fetch before the first
typedef struct {
    uint channel[4][(SKEW + COLUMNS) / 4 + 2];
} Row;

FN Row load_row(Args a, Point corner, int d, int h, uint c) {
    Row row = {{{0}}};
    EACH(j, 4) {
        const uint channel = source_channel(c + j);
        const uint padding = (SOURCE_ZERO(channel) & 255) * (0x01010101u >> (32 - 8 * X_POINTS));
        EVERY(i, SKEW + COLUMNS, X_POINTS) {
            const Point p = source_of(corner, d, h, TAP_OFFSET(W, i) - SKEW);
            row.channel[j][i / 4] |= (inside(p) ? load_points(a, p, channel) : padding) << i % 4 * 8;
        }
    }
    return row;
}

FN Chunk under_taps(const Row* row, int first, int count) {
    const int word = (SKEW + first) / 4, byte = (SKEW + first) % 4;
    Chunk x;
    EACH(j, 4) {
        const uint* const words = row->channel[j] + word;
        x.word[j] = byte ? permute(words[0], words[1], 0x3210 + 0x1111 * byte) : words[0];
    }
    return x;
}
#endif

KERNEL(THREADS, BLOCKS_PER_UNIT) convolve(PARAMETERS) {
    const Args a = ARGUMENTS;
    // Neighbouring threads read what is neighbouring in memory: the words of a point, then tiles, then other channels.
    const UINDEX item = (UINDEX)BLOCK * THREADS + THREAD, tile = item / POINT_WORDS;
    const UINDEX volume = tile / TILES_W / TILES_H / GRID_D, image = volume / VOLUMES * IMAGES;
    const uint column = 4 * (volume % VOLUMES * POINT_WORDS + item % POINT_WORDS);
    Point corner = unravel(tile, GRID_D, TILES_H, TILES_W);
    corner.n = image, corner.h *= TILE_H, corner.w *= TILE_W;
    await_previous_kernel();
    if (image >= BATCH) return;

    Channel channels[4];
    EACH(j, 4) channels[j] = load_channel(a, column + j);
    uint sums[IMAGES][TILE_H][TILE_W * 4] = {{{0}}};
#pragma unroll 1
    for (uint term = 0; term < TERMS; term += BAND * TAPS_W_PADDED) {
        GLOBAL const Chunk* const weights = (GLOBAL const Chunk*)(a.packed + packed_at(column, term));
        const Point first = tap_of(term);
        EACH(n, IMAGES)
            EACH(r, ROWS) {
                const Point q = {n ? min(corner.n + n, BATCH - 1) : corner.n, corner.d, corner.h, corner.w};
                const Row row = load_row(a, q, TAP_OFFSET(D, first.d), TAP_OFFSET(H, first.h + r), column % OC_PADDED);
                EACH(w, TILE_W)
                    EACH(k, ROW_WORDS) {
                        const Chunk x = under_taps(&row, w * STRIDE_W + 4 * k, TAPS_W - 4 * k);
                        EACH(h, TILE_H) {
                            const int tap = r - h * STRIDE_H;
                            if (tap < 0 || tap >= BAND) continue;
                            const Chunk taps = weights[(tap * ROW_WORDS + k) * (INDEX)WORDS];
                            uint* const own = sums[n][h] + 4 * w;
                            EACH(j, 4) own[j] = dot4(x.word[j], taps.word[j], own[j]);
                        }
                    }
            }
    }
    EACH(n, IMAGES)
        EACH(h, TILE_H)
            EVERY(w, TILE_W, Y_POINTS) {
                Point q = {corner.n + n, corner.d, corner.h + h, corner.w + w};
                const Place place = place_of(q, 0, column);
                if (!place.exists) continue;
                Run runs[Y_POINTS];
                EACH(i, Y_POINTS) {
                    runs[i] = finish_run(a, channels, sums[n][h] + 4 * (w + i), q, place_of(q, 0, column));
                    ++q.w;
                }
                store_runs(a, runs, place);
            }
}

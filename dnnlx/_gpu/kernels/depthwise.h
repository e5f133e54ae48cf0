// The depthwise kernel. A thread has four channels of TILE_H x TILE_W grid points. It transposes the words under four
// taps of a row into a word for each channel, which is then one dot product for each output row that it touches.
// A tile is longer than 1 only along axes whose taps are adjacent.

#define WORDS (PHASES * OC_PADDED / 4)
#define TILES_H CEIL_DIV(GRID_H, TILE_H)
#define TILES_W CEIL_DIV(GRID_W, TILE_W)
#define ROWS ((TILE_H - 1) * STRIDE_H + BAND)
#define COLUMNS ((TILE_W - 1) * STRIDE_W + TAPS_W)
#define ROW_WORDS (TAPS_W_PADDED / 4)

FN uint slot_group(uint slot) { return 0; }
FN uint slot_column(uint slot) { return slot; }
FN INDEX packed_at(uint slot, uint k) { return ((INDEX)(k / 4) * 4 * WORDS + slot) * 4; }

// Word j of the result holds byte j of the first `count` words (at most four); its other bytes meet zero weights.
FN Chunk transpose(const uint* words, int count) {
    const uint a = words[0], b = words[min(1, count - 1)], c = words[min(2, count - 1)], d = words[min(3, count - 1)];
    Chunk out;
    EACH(j, 4) {
        const uint pairs = j < 2 ? 0x5140 : 0x7362, front = permute(a, b, pairs);
        out.word[j] = count > 3 ? permute(front, permute(c, d, pairs), j % 2 ? 0x7632 : 0x5410)
                                : permute(front, c, (4 + j) << 8 | (j % 2 ? 0x32 : 0x10));
    }
    return out;
}

KERNEL(THREADS, BLOCKS_PER_UNIT) convolve(PARAMETERS) {
    const Args a = ARGUMENTS;
    // Neighbouring threads read what is neighbouring in memory.
    const UINDEX item = (UINDEX)BLOCK * THREADS + THREAD, tiles = (UINDEX)BATCH * GRID_D * TILES_H * TILES_W;
    const uint column = 4 * (CHANNELS_LAST ? item % WORDS : item / tiles);
    Point corner = unravel(CHANNELS_LAST ? item / WORDS : item % tiles, GRID_D, TILES_H, TILES_W);
    corner.h *= TILE_H, corner.w *= TILE_W;
    await_previous_kernel();
    if (item >= tiles * WORDS) return;

    Channel channels[4];
    EACH(j, 4) channels[j] = load_channel(a, 0, column + j, column + j);
    uint sums[TILE_H][TILE_W][4] = {{{0}}};
#pragma unroll 1
    for (uint term = 0; term < TERMS; term += BAND * TAPS_W_PADDED) {
        GLOBAL const Chunk* const weights = (GLOBAL const Chunk*)(a.packed + packed_at(column, term));
        const Point first = tap_of(term);
        EACH(row, ROWS) {
            uint words[COLUMNS];
            EACH(i, COLUMNS)
                words[i] = load_word(
                    a, source_of(corner, TAP_OFFSET(D, first.d), TAP_OFFSET(H, first.h + row), TAP_OFFSET(W, i)),
                    column % OC_PADDED);
            EACH(w, TILE_W)
                EACH(k, ROW_WORDS) {
                    const Chunk x = transpose(words + w * STRIDE_W + 4 * k, TAPS_W - 4 * k);
                    EACH(h, TILE_H) {
                        const int tap = row - h * STRIDE_H;
                        if (tap < 0 || tap >= BAND) continue;
                        const Chunk taps = weights[(tap * ROW_WORDS + k) * (INDEX)WORDS];
                        EACH(j, 4) sums[h][w][j] = dot4(x.word[j], taps.word[j], sums[h][w][j]);
                    }
                }
        }
    }
    EACH(h, TILE_H)
        EACH(w, TILE_W) {
            const Point q = {corner.n, corner.d, corner.h + h, corner.w + w};
            store_run(a, channels, sums[h][w], q, 0, column);
        }
}

// The first-layer kernel, for at most four input channels. A block keeps the input under IMAGES x TILE_H x TILE_W grid
// points in shared memory, a word for each point, and multiplies straight out of that patch: a chunk is four taps of a
// row.

#define PATCH_H ((TILE_H - 1) * STRIDE_H + SPAN_H)
#define PATCH_W ((TILE_W - 1) * STRIDE_W + SPAN_W)
#define PATCH (IMAGES * TAPS_D * PATCH_H * PATCH_W)
#define ROW_CHUNKS (TAPS_W_PADDED / 4)
#define LOADS (PATCH < 8 * THREADS ? CEIL_DIV(PATCH, THREADS) : 8)
#define TAP_ROWS (PARTS * TAPS_D * TAPS_H)

typedef struct {
    uchar weights[STEPS][BN * BK];
    Output output;
    uint patch[PATCH];
} Shared;

// The distance in the patch from a point's first tap to tap `word`. A tap past the last stays inside the patch.
FN uint patch_offset(uint word) {
    const Point tap = tap_of(4 * word);
    return (tap.d * PATCH_H + TAP_OFFSET(H, tap.h) - ORIGIN_H) * PATCH_W + TAP_OFFSET(W, min(tap.w, TAPS_W - 1)) -
           ORIGIN_W;
}

// The first grid point of the block's tile.
FN Point tile_corner(void) {
    Point q = unravel(BLOCK / (GROUPS * COLUMN_TILES), GRID_D, CEIL_DIV(GRID_H, TILE_H), CEIL_DIV(GRID_W, TILE_W));
    q.n *= IMAGES, q.h *= TILE_H, q.w *= TILE_W;
    return q;
}

FN Point tile_point(UINDEX first, uint row) {
    const Point corner = tile_corner(), p = unravel(first + row, 1, TILE_H, TILE_W);
    const Point q = {p.n < IMAGES ? corner.n + p.n : BATCH, corner.d, corner.h + p.h, corner.w + p.w};
    return q;
}

// corners[i] is the first tap of the thread's row i.
FN void multiply(Sums* sums, LOCAL const Shared* shared, const uint* corners) {
    Chunk x[2 * PIECES];
#if UNIT_DOT
#pragma unroll 1
    for (uint row = 0; row < TAP_ROWS; ++row)
        EACH(part, ROW_CHUNKS) {
            const uint chunk = row * ROW_CHUNKS + part, start = patch_offset(row * TAPS_W_PADDED);
            EACH(i, 2 * PIECES)
                EACH(k, 4) x[i].word[k] = shared->patch[corners[i] + start + patch_offset(4 * part + k)];
            multiply_chunk(sums, x, shared->weights[chunk / 2], chunk % 2, TAPS_W - 4 * part);
        }
#else
    EACH(step, STEPS) {
        EACH(k, 4) {
            const uint chunk = 2 * step + k / 2, offset = patch_offset(chunk / ROW_CHUNKS * TAPS_W_PADDED) +
                                                          patch_offset(chunk % ROW_CHUNKS * 4 + LANE % 4);
            EACH(m, PIECES) x[m].word[k] = shared->patch[corners[2 * m + k % 2] + offset];
        }
        multiply_chunks(sums, x, shared->weights[step], 0);
    }
    finish_products(sums);
#endif
}

KERNEL(THREADS, BLOCKS_PER_UNIT) convolve(PARAMETERS) {
    SHARED_MEMORY(memory, SHARED_BYTES);
    LOCAL Shared* const shared = (LOCAL Shared*)memory;
    const Args a = ARGUMENTS;
    const uint tile = BLOCK % (GROUPS * COLUMN_TILES);
    const Point corner = tile_corner();

    await_previous_kernel();
    copy_weights(shared->weights[0], a.packed + (INDEX)tile * TERMS * BN, TERMS * BN);
    commit_copies();
    // Several loads are in flight before the first is stored.
#pragma unroll 1
    for (uint first = THREAD; first < PATCH; first += LOADS * THREADS) {
        uint words[LOADS];
        EACH(i, LOADS) {
            const Point p = unravel(first + i * THREADS, TAPS_D, PATCH_H, PATCH_W);
            Point source = source_of(corner, TAP_OFFSET(D, p.d), ORIGIN_H + p.h, ORIGIN_W + p.w);
            if (IMAGES > 1) source.n = min(corner.n + p.n, BATCH - 1);
            words[i] = load_word(a, source, tile / COLUMN_TILES * IC);
        }
        EACH(i, LOADS) {
            if (first + i * THREADS < PATCH) shared->patch[first + i * THREADS] = words[i];
        }
    }
    load_channels(a, &shared->output, tile);
    await_copies(0);
    BARRIER();

#pragma unroll 1
    for (uint first = 0; first < IMAGES * TILE_H * TILE_W; first += BM) {
        uint corners[2 * PIECES];
        EACH(i, 2 * PIECES) {
            const Point p = unravel(first + own_row(i), 1, TILE_H, TILE_W);
            corners[i] = ((uint)p.n % IMAGES * TAPS_D * PATCH_H + p.h * STRIDE_H) * PATCH_W + p.w * STRIDE_W;
        }
        Sums sums;
        clear(&sums);
        multiply(&sums, shared, corners);
        store_tile(a, &sums, &shared->output, first, tile);
    }
    REJOIN();
}

// The general kernel, an implicit GEMM. A block keeps to one tile of columns and walks down the rows, which run along
// the output row and on through the batch. Its copies run AHEAD steps before its products, across tiles too.

#define CHUNKS (BK / 16)
#define COPY_ROWS (THREADS / CHUNKS)  // rows that the block copies at once
#define COPIES CEIL_DIV(BM, COPY_ROWS)
#define ROW_TILES CEIL_DIV(POINTS, BM)
#define AHEAD (STAGES - 1 - UNIT_WGMMA)  // a wgmma still reads its stage during the next step
#define WARP_K (THREAD / 32 / WARPS_M)
// Neighbouring threads copy what is neighbouring in memory.
#define COPY_ROW (X_VECTOR > 1 ? THREAD / CHUNKS : THREAD % COPY_ROWS)
#define COPY_CHUNK (X_VECTOR > 1 ? THREAD % CHUNKS : THREAD / COPY_ROWS)

typedef struct {
    uchar x[STAGES][BM * BK];
    uchar weights[RESIDENT ? STEPS : STAGES][BN * BK];
    Channel channels[BN];
    uint partial[(WARPS_K - 1) * BM * BN + 1];
} Shared;

// The next step to be copied.
typedef struct {
    uint row_tile, step, stage;
    Point points[COPIES];
} Cursor;

FN Point grid_point(UINDEX row) { return unravel(row, GRID_D, GRID_H, GRID_W); }

// Whether a step holds any weights for a tile of columns. The first is never skipped, so that a tile has one.
FN bool needed(uint tile, uint step) {
    return !SKIP_STEPS || step == 0 || exists(cell_of(tap_of(step * BK), phase_of(tile % COLUMN_TILES * BN)));
}

// Copies channels c to c + 15 of a group at an input point.
FN void copy_input(Args a, LOCAL uchar* to, Point p, uint group, uint c) {
    const uint first = group * IC + c;
#if !UNIT_DOT && X_VECTOR >= 4
    if (!COMPENSATED || inside(p)) {
        EVERY(j, 16, X_VECTOR)
            copy_async<X_VECTOR>(to + j, a.x + X_AT(p, first + j), inside(p) && (IC == IC_PADDED || c + j < IC));
        return;
    }
#endif
    Chunk chunk;
    if (X_VECTOR == 16 && IC == IC_PADDED && inside(p)) {
        chunk = *(GLOBAL const Chunk*)(a.x + X_AT(p, first));
    } else {
        EACH(j, 4) chunk.word[j] = load_word(a, p, first + 4 * j);
    }
    *(LOCAL Chunk*)to = chunk;
}

FN void copy_step(Args a, LOCAL Shared* shared, Cursor* at, uint tile) {
    if (at->row_tile < ROW_TILES) {
        if (at->step == 0) {
            EACH(i, COPIES)
                at->points[i] =
                    grid_point(min((UINDEX)at->row_tile * BM + i * COPY_ROWS + COPY_ROW, (UINDEX)POINTS - 1));
        }
        const uint k = at->step * BK + COPY_CHUNK * 16;
        const Point tap = tap_of(k);
        EACH(i, COPIES) {
            const Point p = source_of(at->points[i], TAP_OFFSET(D, tap.d), TAP_OFFSET(H, tap.h), TAP_OFFSET(W, tap.w));
            if (BM % COPY_ROWS == 0 || i * COPY_ROWS + COPY_ROW < BM)
                copy_input(a, shared->x[at->stage] + swizzled(i * COPY_ROWS + COPY_ROW, COPY_CHUNK), p,
                           tile / COLUMN_TILES, k % IC_PADDED);
        }
        if (!RESIDENT || at->row_tile < WALKERS)
            copy_weights(shared->weights[RESIDENT ? at->step : at->stage],
                         a.packed + ((INDEX)tile * STEPS + at->step) * (BN * BK), BN * BK);
        do ++at->step;
        while (at->step < STEPS && !needed(tile, at->step));
        if (at->step == STEPS) at->step = 0, at->row_tile += WALKERS;
        at->stage = at->stage == STAGES - 1 ? 0 : at->stage + 1;
    }
    commit_copies();
}

#if UNIT_WGMMA
FN void multiply(Sums* sums, const uchar* x, const uchar* weights) {
    const uint warpgroup = __shfl_sync(~0u, THREAD / 128, 0);  // tells the compiler that it is uniform
    const ulong rows = describe(x + warpgroup * 64 * BK), columns = describe(weights);
    begin_products();
    EVERY(chunk, CHUNKS, 2)
        EACH(m, PIECES) WGMMA(sums->piece[m], rows + m * WARPS_M * BK + chunk, columns + chunk);
    commit_products();
}
#else
FN void multiply(Sums* sums, LOCAL const uchar* x, LOCAL const uchar* weights) {
    Chunk rows[2 * PIECES];
#if UNIT_DOT
#pragma unroll 1
    for (uint chunk = WARP_K; chunk < CHUNKS; chunk += WARPS_K) {
        EACH(i, 2 * PIECES) rows[i] = *(LOCAL const Chunk*)(x + swizzled(own_row(i), chunk));
        multiply_chunk(sums, rows, weights, chunk, 4);
    }
#else
    EVERY(first, CHUNKS, 2 * WARPS_K) {
        const uint chunk = first + (WARPS_K > 1 ? 2 * WARP_K : 0);
        EACH(m, PIECES) rows[m] = load_matrices(x + piece_row(m) * BK + swizzled(LANE % 16, chunk + LANE / 16));
        multiply_chunks(sums, rows, weights, chunk);
    }
#endif
}
#endif

// Adds up the sums of warps that shared a tile's terms, into the first of them.
FN void gather_sums(Sums* sums, LOCAL uint* partial) {
    partial += THREAD % (32 * WARPS_M);
    EACH(j, PIECES * BN / 2) {
        if (WARP_K) partial[(WARP_K - 1) * BM * BN + j * 32 * WARPS_M] = sums->piece[j / (BN / 2)][j % (BN / 2)];
    }
    BARRIER();
    EACH(k, WARPS_K - 1)
        EACH(j, PIECES * BN / 2) {
            if (!WARP_K) sums->piece[j / (BN / 2)][j % (BN / 2)] += partial[k * BM * BN + j * 32 * WARPS_M];
        }
}

KERNEL(THREADS, BLOCKS_PER_UNIT) convolve(PARAMETERS) {
    SHARED_MEMORY(memory, SHARED_BYTES);
    LOCAL Shared* const shared = (LOCAL Shared*)memory;
    const Args a = ARGUMENTS;
    const uint tile = BLOCK % (GROUPS * COLUMN_TILES), walker = BLOCK / (GROUPS * COLUMN_TILES);
    uint steps = SKIP_STEPS ? 0 : STEPS, stage = 0;
    if (SKIP_STEPS)
        for (uint step = 0; step < STEPS; ++step) steps += needed(tile, step);
    Cursor cursor = {walker, 0, 0};

    await_previous_kernel();
    for (int i = 0; i < AHEAD; ++i) copy_step(a, shared, &cursor, tile);
    load_channels(a, shared->channels, tile);
#pragma unroll 1
    for (uint row_tile = walker; row_tile < ROW_TILES; row_tile += WALKERS) {
        Sums sums;
        clear(&sums);
#pragma unroll 1
        for (uint step = 0; step < steps; ++step) {
            await_copies(AHEAD - 1);
            BARRIER();
            if (!UNIT_WGMMA) copy_step(a, shared, &cursor, tile);
            multiply(&sums, shared->x[stage], shared->weights[RESIDENT ? step : stage]);
            if (UNIT_WGMMA) copy_step(a, shared, &cursor, tile);
            await_products(1);
            stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
        finish_products(&sums);
        if (WARPS_K > 1) gather_sums(&sums, shared->partial);
        Point points[2 * PIECES];
        EACH(i, 2 * PIECES) points[i] = grid_point((UINDEX)row_tile * BM + own_row(i));
        if (WARPS_K == 1 || WARP_K == 0) store_tile(a, &sums, shared->channels, points, tile);
        REJOIN();
        if (WALKERS == ROW_TILES) break;  // frees the cursor's registers for the epilogue
    }
}

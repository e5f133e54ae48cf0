// The general kernel, an implicit GEMM. A block keeps to one tile of columns and walks down the rows, which run along
// the output row and on through the batch. Its copies run AHEAD steps before its products, across tiles too.

#define ROW_TILES CEIL_DIV(POINTS, BM)
#define AHEAD (STAGES - 1 - UNIT_WGMMA)  // a wgmma still reads its stage during the next step
#define PIPELINED (STAGED || !RESIDENT)  // else a step has nothing to copy
#define WARP_K (THREAD / 32 / WARPS_M)

typedef struct {
    uchar weights[RESIDENT ? STEPS : STAGES][BN * BK];
    Input x;
    Output output;
    uint partial[(WARPS_K - 1) * BM * BN + 1];
} Shared;

// The next step to be copied.
typedef struct {
    uint row_tile, step, stage;
} Cursor;

FN Point tile_point(UINDEX first, uint row) { return grid_point(first + row); }

// Whether a step holds any weights for a tile of columns. The first is never skipped, so that a tile has one.
FN bool needed(uint tile, uint step) {
    return !SKIP_STEPS || step == 0 || exists(cell_of(tap_of(step * BK), phase_of(tile % COLUMN_TILES * BN)));
}

// An absent tap is left out whole.
FN uint next_step(uint tile, uint step) {
    ++step;
    while (step < STEPS && !needed(tile, step)) step += IC_PADDED / BK - step % max(IC_PADDED / BK, 1);
    return step;
}

FN void copy_step(Args a, LOCAL Shared* shared, Cursor* at, Rows* rows, uint tile) {
    if (at->row_tile < ROW_TILES) {
#if STAGED
        gather_step(a, shared->x.stage[at->stage], rows, at->row_tile, at->step, tile / COLUMN_TILES);
#endif
        if (!RESIDENT || at->row_tile < WALKERS)
            copy_weights(shared->weights[RESIDENT ? at->step : at->stage],
                         a.packed + ((INDEX)tile * STEPS + at->step) * (BN * BK), BN * BK);
        at->step = next_step(tile, at->step);
        if (at->step == STEPS) at->step = 0, at->row_tile += WALKERS;
        at->stage = at->stage == STAGES - 1 ? 0 : at->stage + 1;
    }
    commit_copies();
}

FN void multiply(Sums* sums, LOCAL const Shared* shared, const Rows* rows, uint step, uint stage) {
    LOCAL const uchar* const weights = shared->weights[RESIDENT ? step : stage];
    Chunk x[READ_ROWS];
#if UNIT_DOT
#pragma unroll 1
    for (uint chunk = WARP_K; chunk < CHUNKS; chunk += WARPS_K) {
        EACH(i, READ_ROWS) x[i] = *(LOCAL const Chunk*)input_chunk(&shared->x, rows, step, stage, i, chunk);
        multiply_chunk(sums, x, weights, chunk, 4);
    }
#elif UNIT_WGMMA && STAGED
    const uint warpgroup = __shfl_sync(~0u, THREAD / 128, 0);  // tells the compiler that it is uniform
    const ulong left = describe(shared->x.stage[stage] + warpgroup * 64 * BK), right = describe(weights);
    begin_products();
    EVERY(chunk, CHUNKS, 2)
        EACH(m, PIECES) WGMMA(sums->piece[m], left + m * WARPS_M * BK + chunk, right + chunk);
    commit_products();
#else
    EVERY(first, CHUNKS, 2 * WARPS_K) {
        const uint chunk = first + (WARPS_K > 1 ? 2 * WARP_K : 0);
        EACH(m, PIECES) x[m] = load_matrices(input_chunk(&shared->x, rows, step, stage, m, chunk + LANE / 16));
        multiply_chunks(sums, x, weights, chunk);
        await_products(1);  // frees the registers of the last x but one
    }
#endif
}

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
    uint stage = 0;
    Cursor cursor = {walker, 0, 0};
    Rows rows;

    await_previous_kernel();
    if (PIPELINED) {
        for (int i = 0; i < AHEAD; ++i) copy_step(a, shared, &cursor, &rows, tile);
    } else {
        copy_weights(shared->weights[0], a.packed + (INDEX)tile * TERMS * BN, TERMS * BN);
        commit_copies();
    }
    load_channels(a, &shared->output, tile);
#pragma unroll 1
    for (uint row_tile = walker; row_tile < ROW_TILES; row_tile += WALKERS) {
#if STRIP
        if (WALKERS < ROW_TILES) BARRIER();
        load_strip(a, &shared->x, &rows, row_tile, tile / COLUMN_TILES);
        if (!PIPELINED) {
            await_copies(0);
            BARRIER();
        }
#endif
        Sums sums;
        clear(&sums);
#if !PIPELINED && !UNIT_DOT && TERMS <= 1280
#pragma unroll
#else
#pragma unroll 1
#endif
        for (uint step = 0; step < STEPS; step = next_step(tile, step)) {
            if (PIPELINED) {
                await_copies(AHEAD - 1);
                BARRIER();
            }
            if (PIPELINED && !UNIT_WGMMA) copy_step(a, shared, &cursor, &rows, tile);
            multiply(&sums, shared, &rows, step, stage);
            if (PIPELINED && UNIT_WGMMA) copy_step(a, shared, &cursor, &rows, tile);
            await_products(1);
            stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
        finish_products(&sums);
        if (WARPS_K > 1) gather_sums(&sums, shared->partial);
        if (WARPS_K == 1 || WARP_K == 0) store_tile(a, &sums, &shared->output, (UINDEX)row_tile * BM, tile);
        REJOIN();
        if (WALKERS == ROW_TILES) break;  // frees the cursor's registers for the epilogue
    }
}

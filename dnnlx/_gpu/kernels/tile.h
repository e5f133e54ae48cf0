// A block's BM x BN tile of sums, on dot products, mma.sync or wgmma. All three hold it as tensor cores do: in each
// 16 x 8 piece, lane 4g + t of a warp has columns 2t and 2t + 1 of rows g and g + 8.

#define BM (WARPS_M * 16 * PIECES)
#define LANE (THREAD % 32)
#define WARP_M (THREAD / 32 % WARPS_M)
#define COLUMN_TILES CEIL_DIV((PHASES) * OC_PADDED, BN)  // in a group
#define STEPS (TERMS / BK)

typedef struct {
    uint piece[PIECES][BN / 2];
} Sums;

// The thread's sum in its row i and its column u.
#define SUM(sums, i, u) (sums)->piece[(i) / 2][(u) / 2 * 4 + (i) % 2 * 2 + (u) % 2]
FN uint piece_row(int piece) { return (piece * WARPS_M + WARP_M) * 16; }
FN uint own_row(int i) { return piece_row(i / 2) + i % 2 * 8 + LANE / 4; }
FN uint own_slot(int u) { return u / 2 * 8 + LANE % 4 * 2 + u % 2; }

// Columns are dealt to slots so that a thread's columns form runs, which it stores with no exchange.
FN uint run_column(uint t, uint u) { return (u / RUN * 4 + t) * RUN + u % RUN; }
FN uint tile_column(uint slot) { return run_column(slot / 2 % 4, slot / 8 * 2 + slot % 2); }
FN uint slot_group(uint slot) { return slot / BN / COLUMN_TILES; }
FN uint slot_column(uint slot) { return slot / BN % COLUMN_TILES * BN + tile_column(slot % BN); }

// Byte offset of a 16-byte chunk among rows of BK bytes: free of bank conflicts, and the order that wgmma reads.
FN uint swizzled(uint row, uint chunk) {
    const uint span = BK < 128 ? BK : 128;
    return row * BK + (chunk ^ (row * span / 128 % (span / 16))) * 16;
}

// The packed weights are the images of shared memory, tile by tile and step by step.
FN INDEX packed_at(uint slot, uint k) {
    return ((INDEX)(slot / BN) * STEPS + k / BK) * (BN * BK) + swizzled(slot % BN, k % BK / 16) + k % 16;
}

#if UNIT_DOT
FN void copy_chunk(LOCAL uchar* to, GLOBAL const uchar* from) { *(LOCAL Chunk*)to = *(GLOBAL const Chunk*)from; }
#define commit_copies()
#define await_copies(groups_left)

// sums += x . (one chunk of the weights), for the chunk's first `words` words.
FN void multiply_chunk(Sums* sums, const Chunk* x, LOCAL const uchar* weights, uint chunk, int words) {
    EACH(u, BN / 4) {
        const Chunk w = *(LOCAL const Chunk*)(weights + swizzled(own_slot(u), chunk));
        EACH(k, 4)
            EACH(i, 2 * PIECES) {
                if (k < words) SUM(sums, i, u) = dot4(x[i].word[k], w.word[k], SUM(sums, i, u));
            }
    }
}
#else
FN uint shared_address(const void* p) { return (uint)__cvta_generic_to_shared(p); }

// Starts a copy to shared memory; zeros are written if `present` is false.
template <int BYTES>
FN void copy_async(uchar* to, const uchar* from, bool present) {
    const uint address = shared_address(to), size = present ? BYTES : 0;
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES));
}
FN void copy_chunk(uchar* to, const uchar* from) { copy_async<16>(to, from, true); }
#define commit_copies() asm volatile("cp.async.commit_group;")
// wgmma reads shared memory through another path, to which the copies have to be published.
#define await_copies(groups_left)                                          \
    asm volatile("cp.async.wait_group %0;" ::"n"(groups_left) : "memory"); \
    if (UNIT_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory")

FN Chunk load_matrices(const uchar* row) {
    Chunk c;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
                 : "r"(shared_address(row)));
    return c;
}
#endif

#if UNIT_WGMMA
// A matrix descriptor: the address, the distance between groups of eight rows, and the swizzle.
FN ulong describe(const uchar* tile) {
    const ulong swizzle = BK == 128 ? 1 : BK == 64 ? 2 : 3;
    return shared_address(tile) >> 4 | 1 << 16 | (ulong)(8 * BK >> 4) << 32 | swizzle << 62;
}
#define begin_products() asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define commit_products() asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define await_products(groups_left) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(groups_left) : "memory")
// Keeps the compiler from moving the uses of a sum across the start or the end of asynchronous products.
#define PIN(sum) asm volatile("" : "+r"(sum)::"memory")
#else
#define await_products(groups_left)
#define PIN(sum)
#endif

#if !UNIT_DOT && !(UNIT_WGMMA && STAGED)
// sums += x . (two chunks of the weights). x[m] is a 16 x 32 operand of mma.sync.
FN void multiply_chunks(Sums* sums, const Chunk* x, const uchar* weights, uint chunk) {
#if UNIT_WGMMA
    begin_products();
    EACH(m, PIECES) WGMMA(sums->piece[m], x[m].word, describe(weights) + chunk);
    commit_products();
#else
    EVERY(n, BN, 16) {
        const Chunk w = load_matrices(weights + n * BK + swizzled(LANE / 16 * 8 + LANE % 8, chunk + LANE / 8 % 2));
        EACH(m, PIECES)
            EACH(h, 2) {
                uint* const s = sums->piece[m] + n / 2 + 4 * h;
                asm("mma.sync.aligned.m16n8k32.row.col.s32." X_SIGN
                    "8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+r"(s[0]), "+r"(s[1]), "+r"(s[2]), "+r"(s[3])
                    : "r"(x[m].word[0]), "r"(x[m].word[1]), "r"(x[m].word[2]), "r"(x[m].word[3]), "r"(w.word[2 * h]),
                      "r"(w.word[2 * h + 1]));
            }
    }
#endif
}
#endif

FN void clear(Sums* sums) {
    EACH(m, PIECES)
        EACH(j, BN / 2) {
            sums->piece[m][j] = 0;
            PIN(sums->piece[m][j]);
        }
}

FN void finish_products(Sums* sums) {
    await_products(0);
    EACH(m, PIECES)
        EACH(j, BN / 2) PIN(sums->piece[m][j]);
}

FN void copy_weights(LOCAL uchar* to, GLOBAL const uchar* from, uint bytes) {
    EVERY(i, bytes, 16 * THREADS) {
        if (i + 16 * THREADS <= bytes || i + 16 * THREAD < bytes)
            copy_chunk(to + i + 16 * THREAD, from + i + 16 * THREAD);
    }
}

// The shared memory of the epilogue. Where channels come first, a warp has too few points for a long store, so the
// block exchanges runs: those of 16 columns at a time, in two buffers by turns. The spare points avoid bank conflicts.
typedef struct ALIGNED(16) {
#if EXCHANGES
    Run runs[2][4][BM + 8];
#endif
    Channel channels[BN];
} Output;

FN void load_channels(Args a, LOCAL Output* output, uint tile) {
    for (uint slot = tile * BN + THREAD; slot < (tile + 1) * BN; slot += THREADS)
        output->channels[slot % BN] = load_channel(a, slot);
}

// The grid point of a row among those from `first` on, which each kernel defines; beyond the batch if there is none.
FN Point tile_point(UINDEX first, uint row);

FN void store_tile(Args a, const Sums* sums, LOCAL Output* output, UINDEX first, uint tile) {
    const uint group = tile / COLUMN_TILES, column = tile % COLUMN_TILES * BN;
    Point points[2 * PIECES];
    EACH(i, 2 * PIECES) points[i] = tile_point(first, own_row(i));
    EVERY(u, BN / 4, RUN) {
        Channel own[RUN];
        EACH(j, RUN) own[j] = output->channels[own_slot(u + j)];
        EACH(i, 2 * PIECES) {
            const Place place = place_of(points[i], group, column + run_column(LANE % 4, u));
            if (!place.exists) continue;
            uint own_sums[RUN];
            EACH(j, RUN) own_sums[j] = SUM(sums, i, u + j);
            const Run run = finish_run(a, own, own_sums, points[i], place);
#if EXCHANGES
            output->runs[u / RUN % 2][LANE % 4][own_row(i)] = run;
#else
            store_runs(a, &run, place);
#endif
        }
#if EXCHANGES
        BARRIER();
        const uint row = THREAD % (BM / Y_POINTS) * Y_POINTS;
        EVERY(done, 4, THREADS * Y_POINTS / BM) {
            const uint t = done + THREAD / (BM / Y_POINTS);
            const Place place = place_of(tile_point(first, row), group, column + run_column(t, u));
            if (t >= 4 || !place.exists) continue;
            Run runs[Y_POINTS];
            EACH(i, Y_POINTS) runs[i] = output->runs[u / RUN % 2][t][row + i];
            store_runs(a, runs, place);
        }
        if (BN == 16) BARRIER();  // else the next tile starts with the other buffer
#endif
    }
}

// How the general kernel's input reaches shared memory. Either each step gathers its own rows of the matrix into a
// stage, or a tile first copies its strip (strip.py): all channels of the input points under it, each only once.

#define CHUNKS (BK / 16)
#define READ_ROWS (UNIT_DOT ? 2 * PIECES : PIECES)  // whose addresses a thread needs
FN uint read_row(int i) { return UNIT_DOT ? own_row(i) : piece_row(i) + LANE % 16; }

// Rows past the last repeat it, or the last X_POINTS.
FN Point row_point(uint row_tile, uint row) {
    return grid_point(min((UINDEX)row_tile * BM + row, (UINDEX)POINTS - (STAGED ? X_POINTS : 1)));
}

// Channels c to c + 15 of a group at an input point.
FN Chunk load_chunk(Args a, Point p, uint group, uint c) {
    const uint first = group * IC + c;
    if (X_VECTOR == 16 && IC == IC_PADDED && inside(p)) return *(GLOBAL const Chunk*)(a.x + X_AT(p, first));
    Chunk chunk;
    EACH(j, 4) chunk.word[j] = load_word(a, p, first + 4 * j);
    return chunk;
}

// 16 channels of X_POINTS points, where channels come first.
typedef struct {
    uint channel[16];
} Block;

FN Block load_block(Args a, Point p, uint group, uint c) {
    const int first = group * IC + c;
    Block block;
    EACH(j, 16) block.channel[j] = load_points(a, p, IC == IC_PADDED ? first + j : source_channel(first + j));
    return block;
}

// The point that a thread stores in its turn i. Neighbouring threads start at different ones, to use different banks.
FN uint point_in_turn(int i) { return (i + THREAD * X_POINTS / 8) % X_POINTS; }

FN Chunk point_of_block(const Block* block, uint point) {
    const uint order = 0x40 + 0x11 * point, *words = block->channel;
    Chunk chunk;
    EVERY(j, 16, 4)
        chunk.word[j / 4] =
            permute(permute(words[j], words[j + 1], order), permute(words[j + 2], words[j + 3], order), 0x5410);
    return chunk;
}

#if STAGED
#define COPY_ROWS (THREADS / CHUNKS * X_POINTS)  // rows that the block copies at once
#define COPIES CEIL_DIV(BM, COPY_ROWS)
// Neighbouring threads copy what is neighbouring in memory.
#define COPY_ROW (X_VECTOR > 1 ? THREAD / CHUNKS : THREAD * X_POINTS % COPY_ROWS)
#define COPY_CHUNK (X_VECTOR > 1 ? THREAD % CHUNKS : THREAD * X_POINTS / COPY_ROWS)

typedef struct {
    uchar stage[STAGES][BM * BK];
} Input;

// The rows that a thread copies.
typedef struct {
    Point point[COPIES];
} Rows;

FN void copy_input(Args a, LOCAL uchar* to, Point p, uint group, uint c) {
#if !UNIT_DOT && X_VECTOR >= 4
    if (!COMPENSATED || inside(p)) {
        EVERY(j, 16, X_VECTOR)
            copy_async<X_VECTOR>(to + j, a.x + X_AT(p, group * IC + c + j),
                                 inside(p) && (IC == IC_PADDED || c + j < IC));
        return;
    }
#endif
    *(LOCAL Chunk*)to = load_chunk(a, p, group, c);
}

FN void gather_step(Args a, LOCAL uchar* stage, Rows* rows, uint row_tile, uint step, uint group) {
    if (step == 0)
        EACH(i, COPIES) rows->point[i] = row_point(row_tile, i * COPY_ROWS + COPY_ROW);
    const uint k = step * BK + COPY_CHUNK * 16;
    EACH(i, COPIES) {
        const uint row = i * COPY_ROWS + COPY_ROW;
        if (BM % COPY_ROWS && row >= BM) continue;
        const Point p = under_tap(rows->point[i], tap_of(k));
        if (X_POINTS == 1) {
            copy_input(a, stage + swizzled(row, COPY_CHUNK), p, group, k % IC_PADDED);
        } else {  // each grid point reads its own input point
            const Block block = load_block(a, p, group, k % IC_PADDED);
            EACH(j, X_POINTS)
                *(LOCAL Chunk*)(stage + swizzled(row + point_in_turn(j), COPY_CHUNK)) =
                    point_of_block(&block, point_in_turn(j));
        }
    }
}

FN LOCAL const uchar* input_chunk(LOCAL const Input* x, const Rows* rows, uint step, uint stage, int i, uint chunk) {
    return x->stage[stage] + piece_row(UNIT_DOT ? i / 2 : i) * BK + swizzled(read_row(i) % 16, chunk);
}
#else
#define PLANES (IC_PADDED / 16)
#define ITEMS (STRIP / X_POINTS * PLANES)
#define MOST_LOADS (STRIP_LOADS * (X_VECTOR > 1 ? 4 : 1))
#define LOADS (ITEMS < MOST_LOADS * THREADS ? CEIL_DIV(ITEMS, THREADS) : MOST_LOADS)

// A plane has 16 channels of each point of the strip, and then of the padding.
typedef struct {
    Chunk plane[PLANES][STRIP + 1];
} Input;

// The rows that a thread reads, and where their first taps lie in the strip.
typedef struct {
    Point point[READ_ROWS];
    uint first[READ_ROWS];
} Rows;

// The number of the input point under the first tap of grid point q.
FN INDEX position(Point q) {
    const Point p = source_of(q, ORIGIN_D, ORIGIN_H, ORIGIN_W);
    return (((INDEX)p.n * SIZE_D + p.d) * SIZE_H + p.h) * SIZE_W + p.w;
}

// Point i of the strip. What lies outside the input is never multiplied, so any point will do for it.
FN Point strip_point(INDEX start, uint i) {
    const INDEX at = start + i + i / STRIP_SLAB * ((INDEX)SIZE_H * SIZE_W - STRIP_SLAB) +
                     i % STRIP_SLAB / STRIP_LINE * (SIZE_W - STRIP_LINE);
    return unravel(min((UINDEX)at, (UINDEX)BATCH * SIZE_D * SIZE_H * SIZE_W - X_POINTS), SIZE_D, SIZE_H, SIZE_W);
}

// An item is a plane's part of X_POINTS points. Neighbouring items are neighbours in memory.
FN uint item_plane(uint item) { return X_VECTOR > 1 ? item % PLANES : item * X_POINTS / STRIP; }
FN uint item_point(uint item) { return X_VECTOR > 1 ? item / PLANES : item * X_POINTS % STRIP; }

// Copies several items, whose loads are in flight together.
FN void copy_items(Args a, LOCAL Input* x, INDEX start, uint group, uint first) {
    Chunk chunks[LOADS];
    Block blocks[LOADS];
    EACH(i, LOADS) {
        const uint item = min(first + i * THREADS, (uint)ITEMS - 1);
        const Point p = strip_point(start, item_point(item));
        if (X_VECTOR > 1)
            chunks[i] = load_chunk(a, p, group, 16 * item_plane(item));
        else
            blocks[i] = load_block(a, p, group, 16 * item_plane(item));
    }
    EACH(i, LOADS) {
        const uint item = first + i * THREADS;
        if (item >= ITEMS) break;
        EACH(j, X_POINTS)
            x->plane[item_plane(item)][item_point(item) + point_in_turn(j)] =
                X_VECTOR > 1 ? chunks[i] : point_of_block(blocks + i, point_in_turn(j));
    }
}

FN void load_strip(Args a, LOCAL Input* x, Rows* rows, uint row_tile, uint group) {
    const INDEX start = (position(row_point(row_tile, 0)) - STRIP_LEAD) & -X_POINTS;
#pragma unroll 1
    for (uint first = THREAD; first < ITEMS; first += LOADS * THREADS) copy_items(a, x, start, group, first);
    for (uint c = 4 * THREAD; c < IC_PADDED && row_tile < WALKERS; c += 4 * THREADS)
        x->plane[c / 16][STRIP].word[c / 4 % 4] = padding_word(a, group * IC + c);
    EACH(i, READ_ROWS) {
        rows->point[i] = row_point(row_tile, read_row(i));
        rows->first[i] = position(rows->point[i]) - start;
    }
}

FN LOCAL const uchar* input_chunk(LOCAL const Input* x, const Rows* rows, uint step, uint stage, int i, uint chunk) {
    const uint k = step * BK + (IC_PADDED % BK ? 16 * chunk : 0),
               plane = k % IC_PADDED / 16 + (IC_PADDED % BK ? 0 : chunk);
    const Point tap = tap_of(k);
    const uint at = rows->first[i] + (TAP_OFFSET(D, tap.d) - ORIGIN_D) * STRIP_SLAB +
                    (TAP_OFFSET(H, tap.h) - ORIGIN_H) * STRIP_LINE + TAP_OFFSET(W, tap.w) - ORIGIN_W;
    return (LOCAL const uchar*)&x->plane[plane][inside(under_tap(rows->point[i], tap)) ? at : STRIP];
}
#endif

// The problem as every kernel sees it: a matrix product with a row for each point of a grid, a column for each
// (phase, output channel) and a term for each (tap, input channel). problem.py explains the constants of an axis.

typedef struct {
    int n, d, h, w;
} Point;

#define POINTS ((INDEX)BATCH * GRID_D * GRID_H * GRID_W)
#define PHASES (PHASES_D * PHASES_H * PHASES_W)
#define TAP_OFFSET(A, tap) (ORIGIN_##A + (int)((LEAD_##A + (uint)(tap) * max(DILATION_##A, STEP_##A)) / STEP_##A))

// Position `index` of a row-major (any, depth, height, width) box.
FN Point unravel(UINDEX index, uint depth, uint height, uint width) {
    const UINDEX row = index / width, plane = row / height;
    const Point p = {(int)(plane / depth), (int)(plane % depth), (int)(row % height), (int)(index % width)};
    return p;
}

FN Point grid_point(UINDEX row) { return unravel(row, GRID_D, GRID_H, GRID_W); }

FN Point phase_of(uint column) { return unravel(column / OC_PADDED, PHASES_D, PHASES_H, PHASES_W); }

// The tap of term k. Its n counts the parts into which weights wider than a byte are split.
FN Point tap_of(uint k) { return unravel(k / IC_PADDED, TAPS_D, TAPS_H, TAPS_W_PADDED); }

// The cell of the weights that a tap applies in a phase, along one axis; -1 if none.
FN int cell_index(int distance, int dilation, int cells) {
    return distance >= 0 && distance % dilation == 0 && distance / dilation < cells ? distance / dilation : -1;
}
#define CELL(A, tap, phase) cell_index(TAP_OFFSET(A, tap) * STEP_##A - START_##A - (phase), DILATION_##A, KERNEL_##A)

FN Point cell_of(Point tap, Point phase) {
    const Point cell = {0, CELL(D, tap.d, phase.d), CELL(H, tap.h, phase.h), CELL(W, tap.w, phase.w)};
    return cell;
}

FN bool exists(Point cell) { return (cell.d | cell.h | cell.w) >= 0; }

// Where coordinate i of an axis of n cells is read from; zero padding leaves it outside.
FN int extend(int i, int n) {
    if (PADDING_ZEROS) return i;
    if (PADDING_EDGE || n == 1) return min(max(i, 0), n - 1);
    const int64 period = PADDING_WRAP ? n : 2 * (int64)n - 2 * PADDING_REFLECT, j = (i % period + period) % period;
    return j < n ? j : period - j - PADDING_SYMMETRIC;
}

// The input point at an offset from grid point q.
FN Point source_of(Point q, int d, int h, int w) {
    const Point p = {q.n, extend(q.d * STRIDE_D + d, SIZE_D), extend(q.h * STRIDE_H + h, SIZE_H),
                     extend(q.w * STRIDE_W + w, SIZE_W)};
    return p;
}

FN Point under_tap(Point q, Point tap) {
    return source_of(q, TAP_OFFSET(D, tap.d), TAP_OFFSET(H, tap.h), TAP_OFFSET(W, tap.w));
}

FN bool inside(Point p) { return (uint)p.d < SIZE_D && (uint)p.h < SIZE_H && (uint)p.w < SIZE_W; }

// The input channel behind channel c of a word. Those past the last meet zero weights, so any byte will do.
FN uint source_channel(uint c) { return min(c / MULTIPLIER, (uint)X_CHANNELS - 1); }

// The input channel that term k of a column multiplies.
FN uint term_channel(uint group, uint column, uint k) {
    return source_channel(KERNEL_DEPTHWISE ? column % OC_PADDED : group * IC + k % IC_PADDED);
}

// Padding holds the zero point, so that one compensation serves a whole column.
FN uint padding_word(Args a, uint c) {
    uint word = 0;
    EACH(j, 4) word |= (uint)(SOURCE_ZERO(source_channel(c + j)) & 255) << 8 * j;
    return word;
}

// Channels c to c + 3 of an input point.
FN uint load_word(Args a, Point p, uint c) {
    if (!inside(p)) return padding_word(a, c);
    if (X_VECTOR >= 4) return *(GLOBAL const uint*)(a.x + X_AT(p, min(c, (uint)X_CHANNELS - 4)));
    uint word = 0;
    EACH(j, 4) word |= (uint)a.x[X_AT(p, source_channel(c + j))] << 8 * j;
    return word;
}

// Channel c of X_POINTS input points that follow one another in memory.
FN uint load_points(Args a, Point p, int c) {
    GLOBAL const uchar* const at = a.x + X_AT(p, c);
    return X_POINTS == 4 ? *(GLOBAL const uint*)at : X_POINTS == 2 ? *(GLOBAL const ushort*)at : *at;
}

// What the epilogue needs of one column.
typedef struct ALIGNED(CHANNEL_WORDS % 2 ? 4 : 8) {
    uint word[CHANNEL_WORDS];
} Channel;

// Declares an operand's values for the run at channel c of the result. `element` is its value at `channel`, and
// `vector` of them can be read at once. Channels past the end of the group repeat its last.
#define LOAD_RUN(name, type, vector, element)                                    \
    typedef struct ALIGNED(RUN * sizeof(type)) {                                 \
        type value[RUN];                                                         \
    } name##_type;                                                               \
    name##_type name;                                                            \
    EACH(j, RUN) {                                                               \
        const uint channel = c + (OC % RUN ? min((uint)j, OC - 1 - c % OC) : j); \
        if (vector < RUN || OC % RUN)                                            \
            name.value[j] = element;                                             \
        else if (j == 0)                                                         \
            name = *(GLOBAL const name##_type*)&element;                         \
    }

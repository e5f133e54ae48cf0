// From sums to the result. A thread finishes runs: RUN neighbouring channels of one point. It stores a run at once, or
// where channels come first, each channel of the runs of Y_POINTS neighbouring points.

// The order of the packed weights, which each kernel defines. A slot is a column's place in it.
FN uint slot_group(uint slot);
FN uint slot_column(uint slot);
FN INDEX packed_at(uint slot, uint k);

// The last word of a channel is its compensation, which the packed weights end with.
FN Channel load_channel(Args a, uint slot) {
    Channel channel;
    load_channel_values(a, slot_group(slot) * OC + min(slot_column(slot) % OC_PADDED, (uint)OC - 1), &channel);
    if (COMPENSATED)
        channel.word[CHANNEL_WORDS - 1] = COMPENSATION_FACTOR * ((GLOBAL const uint*)(a.packed + WEIGHT_BYTES))[slot];
    if (WIDE_ZERO) channel.word[CHANNEL_WORDS - 2] = slot;
    return channel;
}

// Padding holds only the low byte of a zero point. This is what the rest would have added to a sum at grid point q.
FN uint missing_padding(Args a, Point q, uint slot) {
    uint sum = 0;
#pragma unroll 1
    for (uint first = 0; first < TERMS; first += IC_PADDED) {
        const uint end = inside(under_tap(q, tap_of(first))) ? first : min(first + IC_PADDED, (uint)TERMS);
#pragma unroll 1
        for (uint k = first; k < end; ++k) {
            const int zero = SOURCE_ZERO(term_channel(slot_group(slot), slot_column(slot), k));
            sum += (zero - (X_TYPE)zero) * (schar)a.packed[packed_at(slot, k / 4 * 4) + k % 4];
        }
    }
    return sum;
}

// Where the run of a grid point from some column on goes.
typedef struct {
    Point p;
    uint oc, c;  // its first channel, in the group and in all
    bool exists;
} Place;

FN Place place_of(Point q, uint group, uint column) {
    const Point phase = phase_of(column);
    const Point p = {q.n, q.d * STEP_D + phase.d - SHIFT_D, q.h * STEP_H + phase.h - SHIFT_H,
                     q.w * STEP_W + phase.w - SHIFT_W};
    const uint oc = column % OC_PADDED;
    const bool within = (uint)p.n < BATCH && (uint)p.d < OUT_D && (uint)p.h < OUT_H && (uint)p.w < OUT_W;
    const Place place = {p, oc, group * OC + oc, within && !phase.n && (OC == OC_PADDED || oc < OC)};
    return place;
}

typedef union ALIGNED(RUN * sizeof(Y_TYPE) < 16 ? RUN * sizeof(Y_TYPE) : 16) {
    uint word[RUN * sizeof(Y_TYPE) / 4];
    Y_TYPE value[RUN];
} Run;

FN Run finish_run(Args a, const Channel* channels, uint* sums, Point q, Place place) {
    EACH(j, RUN) {
        if (COMPENSATED) sums[j] -= channels[j].word[CHANNEL_WORDS - 1];
        if (WIDE_ZERO) sums[j] += missing_padding(a, q, channels[j].word[CHANNEL_WORDS - 2]);
    }
    RESULT v[RUN];
    epilogue(a, channels, sums, place.p, place.c, v);
    Run run;
    if (sizeof(Y_TYPE) > 1) {
        EACH(j, RUN) run.value[j] = v[j];
    } else {
        EVERY(j, RUN, 4) run.word[j / 4] = push_bytes(push_bytes(0, v[j + 3], v[j + 2]), v[j + 1], v[j]);
    }
    return run;
}

typedef struct ALIGNED(Y_POINTS * sizeof(Y_TYPE)) {
    Y_TYPE value[Y_POINTS];
} Points;

// Stores channel j of the runs of Y_POINTS points.
FN void store_points(GLOBAL Y_TYPE* to, const Run* runs, int j) {
    uint words[Y_POINTS];
    Points points;
    EACH(i, Y_POINTS) words[i] = runs[i].word[0], points.value[i] = runs[i].value[j];
    if (sizeof(Y_TYPE) == 1 && Y_POINTS == 4)
        *(GLOBAL uint*)to = transpose(words, Y_POINTS).word[j];
    else
        *(GLOBAL Points*)to = points;
}

// `place` is that of the first of Y_POINTS runs.
FN void store_runs(Args a, const Run* runs, Place place) {
    GLOBAL Y_TYPE* const y = (GLOBAL Y_TYPE*)a.y;
    const Point p = place.p;
    if (Y_VECTOR) {
        *(GLOBAL Run*)(y + Y_AT(p, place.c)) = runs[0];
    } else {
        EACH(j, RUN)
            if (OC == OC_PADDED || place.oc + j < OC) store_points(y + Y_AT(p, (int)place.c + j), runs, j);
    }
    if (Y_CHANNELS > GROUPS * OC && place.c + RUN >= GROUPS * OC)  // a blocked layout's spare channels
        for (uint spare = GROUPS * OC; spare < Y_CHANNELS; ++spare)
            EACH(i, Y_POINTS) y[Y_AT(p, spare) + i] = 0;
}

// From sums to the result. A thread stores runs: RUN neighbouring channels of one point.

// `slot` is the column's place in the packed weights, which end with a compensation for each slot.
FN Channel load_channel(Args a, uint group, uint column, uint slot) {
    Channel channel;
    load_channel_values(a, group * OC + min(column % OC_PADDED, (uint)OC - 1), &channel);
    if (COMPENSATED)
        channel.word[CHANNEL_WORDS - 1] = COMPENSATION_FACTOR * ((GLOBAL const uint*)(a.packed + WEIGHT_BYTES))[slot];
    return channel;
}

typedef union ALIGNED(RUN * sizeof(Y_TYPE)) {
    uint word[RUN * sizeof(Y_TYPE) / 4];
    Y_TYPE value[RUN];
} Run;

// Finishes the sums of grid point q from `column` on, and stores those that are part of the result.
FN void store_run(Args a, const Channel* channels, uint* sums, Point q, uint group, uint column) {
    const Point phase = phase_of(column);
    const Point p = {q.n, q.d * STEP_D + phase.d - SHIFT_D, q.h * STEP_H + phase.h - SHIFT_H,
                     q.w * STEP_W + phase.w - SHIFT_W};
    const uint oc = column % OC_PADDED, c = group * OC + oc;
    if (phase.n || (OC != OC_PADDED && oc >= OC)) return;
    if ((uint)p.n >= BATCH || (uint)p.d >= OUT_D || (uint)p.h >= OUT_H || (uint)p.w >= OUT_W) return;

    EACH(j, RUN) sums[j] -= COMPENSATED ? channels[j].word[CHANNEL_WORDS - 1] : 0;
    RESULT v[RUN];
    epilogue(a, channels, sums, p, c, v);
    Run run;
    if (sizeof(Y_TYPE) > 1) {
        EACH(j, RUN) run.value[j] = v[j];
    } else {
        EVERY(j, RUN, 4) run.word[j / 4] = push_bytes(push_bytes(0, v[j + 3], v[j + 2]), v[j + 1], v[j]);
    }

    GLOBAL Y_TYPE* const y = (GLOBAL Y_TYPE*)a.y;
    if (Y_VECTOR) {
        *(GLOBAL Run*)(y + Y_AT(p, c)) = run;
    } else {
        EACH(j, RUN)
            if (oc + j < OC) y[Y_AT(p, c + j)] = run.value[j];
    }
    if (Y_CHANNELS > GROUPS * OC && group == GROUPS - 1 && oc + RUN >= OC)  // a blocked layout's spare channels
        for (uint spare = GROUPS * OC; spare < Y_CHANNELS; ++spare) y[Y_AT(p, spare)] = 0;
}

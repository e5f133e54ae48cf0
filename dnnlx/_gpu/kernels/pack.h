// Packs the weights, a block for each slot, in the order of the kernel before it in the source, and sums the slot's
// compensation. Here `x` is the plain weights.

// How much of a weight so many signed bytes can hold.
FN int held(int weight, int parts) { return min(max(weight, -128 * parts), 127 * parts); }

// The weight of a term in a column, less its zero point; zero where the term is padding.
FN int term_weight(Args a, uint group, uint column, uint k) {
    const Point phase = phase_of(column), tap = tap_of(k), cell = cell_of(tap, phase);
    const uint oc = column % OC_PADDED, c = group * OC + oc;
    const uint ic = k % IC_PADDED - (KERNEL_DEPTHWISE ? 0 : oc / W_OC * W_IC);  // merged groups lie on a diagonal
    if (!SIZE_W || phase.n || tap.n >= PARTS || tap.w >= TAPS_W || !exists(cell) || oc >= OC || ic >= W_IC) return 0;
    const int whole = ((GLOBAL const W_TYPE*)a.x)[W_AT(cell, c / W_OC, c % W_OC, ic)] - WEIGHT_ZERO(c);
    return held(whole, tap.n + 1) - held(whole, tap.n);
}

KERNEL(PACK_THREADS, 1) pack(PARAMETERS) {
    SHARED_MEMORY(memory, 4 * PACK_THREADS);
    LOCAL uint* const partial = (LOCAL uint*)memory;
    const Args a = ARGUMENTS;
    const uint group = slot_group(BLOCK), column = slot_column(BLOCK);
    uint sum = 0;
#pragma unroll 1
    for (uint first = 4 * THREAD; first < TERMS; first += 4 * PACK_THREADS) {
        uint word = 0;
        EACH(j, 4) {
            const int weight = term_weight(a, group, column, first + j);
            word |= (uint)(weight & 255) << 8 * j;
            sum += weight * COMPENSATION_TERM(term_channel(group, column, first + j));
        }
        *(GLOBAL uint*)(a.packed + packed_at(BLOCK, first)) = word;
    }
    sum = subgroup_sum(sum);
    if (LEADS_SUBGROUP) partial[SUBGROUP] = sum;
    BARRIER();
    if (THREAD == 0) {
        uint total = 0;
        for (uint i = 0; i < SUBGROUPS(PACK_THREADS); ++i) total += partial[i];
        ((GLOBAL uint*)(a.packed + WEIGHT_BYTES))[BLOCK] = total;
    }
    REJOIN();
}

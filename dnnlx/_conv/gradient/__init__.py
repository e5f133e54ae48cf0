"""The weight gradient: dw[oc][ic][tap] is the sum over output pixels of x[pixel + tap][ic] * dy[pixel][oc].

The pixels are cut into boxes, and the boxes into a few slices. Each slice has its own copy of the `Sums`, cut into
parts by channels. A task adds the boxes of one slice into one part:

    sources    find a box of x and of dy in place, or stage them, as in the forward pass
    core       multiplies the two (`direct`, `depthwise` or `winograd`) and adds the box's total to the sums

A `Reduction` then adds the slices in order, and converts and transposes them into dw and dbias. No cut depends on the
number of threads, and no chain of additions is longer than a box or a slice.

Some plans multiply by zeros that stand for padding, which would spread a NaN or an infinity. If such a plan gives a sum
that is not finite, one that skips the padding repeats the call.
"""

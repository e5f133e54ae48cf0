"""The weight gradient: dw[oc][ic][tap] is the sum over output pixels of x[pixel + tap][ic] * dy[pixel][oc].

The pixels are cut into boxes, the boxes into a few slices, and the channels into parts. A task adds the boxes of one
slice into its own sums for one part:

    sources    find a box of x and of dy in place, or stage them, as in the forward pass
    core       multiplies the two (`direct`, `rows`, `crossed`, `depthwise` or `winograd`) and adds to the sums

A `Reduction` then adds the slices in order, and converts and transposes them into dw and dbias. No cut depends on the
number of threads, and no chain of additions is longer than a box or a slice.

A core refuses a box with a value that it would spread or flush. A stand-in, the plainest direct plan, then adds it.
"""

"""Long kernels, as products of spectra.

A box's padded window is read as one flat signal, in which the taps are a sparse filter, so one transform serves one to
three axes. The sums that wrap around a row's end, or that a stride steps over, are dropped.

    plan        picks the signal's length and a box that fills it
    passes      the kernels and factors of a transform
    transform   runs them, on a window or on weights
    guard       finds the outputs that the transform's rounding would spoil, and sums those directly
    core        one task
"""

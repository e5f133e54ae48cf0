"""Max and average pooling, and their gradients.

A task is a box of windows in some slices (images, planes or blocks of channels). It lists the box's lines once, and
then a kernel sweeps them, slice by slice. `.impl` names the way:

    rows        a line is a row of results, whose windows along the row are unrolled
    pixels      a line is one result, for windows too wide for that
    planes      a window is a whole plane, whose cells are in the lanes
    transposed  small planes fill few lanes, so a task transposes some into a block of channels, and its results back
    gathered    the same with a plain copy, for pixels so long that they crowd the cache
    separable   wide windows at a stride of 1: see that package
    sliding     NumPy in float64, for other windows that overlap heavily; a kernel only runs the epilogue

No indices pass from forward to backward. A maximum's gradient searches each window again and "routes" dy to the winner,
by windows or by columns (x86/pool_windows.cpp and pool_columns.cpp); an average's gathers for each cell the "shares" of
the windows over it.

    descriptor.py  checks the arguments
    tiling.py      cuts the problem into tasks
    specs.py       the kernels' specs, and the cost model that chooses their register blocks
    plan.py        chooses the way, and lays out the scratch memory
    lines.pxd      finds a task's windows and lists its lines
    drivers.pyx    the loops, the primitives and the functions
    sliding.py     the last way
"""

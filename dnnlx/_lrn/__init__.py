"""Local response normalization and its gradient.

A window is separable, so each of its axes is one pass over rows that stay in the cache, and the last pass also runs a
formula on the sums. Forward is one such stage. Backward is two, and the second follows the first through a ring of
rows. One kernel serves every pass; lrn.hpp lists the ways in which it sums taps, and `.impl` names those of a stage.

    descriptor.py   checks the arguments
    formulas.py     what follows a window's sum, for one vector
    programs.py     repeats a formula for several vectors: along a row, or in a stack of rows
    unrolled.py     or for whole periods of vectors, as a pipeline that also does the sums
    arrangement.py  sees the tensor as rows, and chooses how each axis is summed
    passes.py       gives each pass its program, and its spec from specs.py
    plan.py         cuts the rows into tasks, and lays out their scratch memory and prefetching
    drivers.pyx     the primitives and the functions
    tasks.pyx       the loops of a task; those of one stage are in rows.pxd
    sliding.py      NumPy in float64, for huge windows and for sums that overflow float32
"""

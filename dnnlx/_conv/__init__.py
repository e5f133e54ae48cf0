"""Convolution.

A descriptor checks the arguments and holds a `Geometry`. `problem` states that as one or more forward phases, which is
all that the rest knows: the data gradient is one phase for each position within a stride. `restating` finds simpler
forms. `plan` asks each algorithm (`direct`, `rows`, `shifted`, `depthwise`, `winograd`, `crossed`, `fourier`) for
its candidates and takes the cheapest. They share the estimates of `costs`, and the ways to store a box in `results`.

Every plan runs as a `Sweep`, whose task is one box of output pixels and one part of the output channels:

    source     finds the box's input in place, or stages it: converted, transposed and padded, in the thread's scratch
    cores      one for each phase; loops around a kernel that read channels-last or planar data and packed weights
    sink       if the cores cannot write the result in place, moves their tile there, through the epilogue
"""

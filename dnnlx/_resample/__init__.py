"""Resampling and its adjoint.

Along each axis, resampling is a banded matrix, and its gradient the transposed one. The result is cut into tiles. For
each tile, one to three passes apply the matrices to a few sheets at a time, through buffers that stay in the cache.

    desc.py         checks the arguments
    bands.py        describes the matrix of an axis in integers
    problem.py      reduces every layout to planes of (depth, height, width) pixels
    geometry.py     gives the shapes of a tile from pass to pass, and the sizes of buffers and tables
    costs.py        estimates the cycles of a tile
    plan.py         chooses the order of the passes and the tile, and lays out their memory
    specs.py        describes the kernel of each pass
    matrix.pxd      gives the taps of a result, and their weights
    tables.pyx      writes the part of a matrix that a tile needs, in the forms that the kernel reads
    driver.pyx      runs the passes
    primitives.pyx  the primitives and the functions

One kernel serves every pass. It blends whole vectors, along one axis or two at once; or, where a pixel is narrower
than a vector, it picks each lane's taps out of a window held in registers; several lanes share the taps of a
long filter. Absent taps are skipped, so that NaN does not spread.
"""

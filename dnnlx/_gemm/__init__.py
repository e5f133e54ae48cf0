"""Matrix products: `brgemm`, `brdgmm` and `matmul`.

All three are one loop nest: for each matrix of a stack, C = epilogue(sum_i A_i B_i). `matmul` has a stack and one term,
the other two have terms and no stack, and in `brdgmm` each B_i is diagonal.

    problem.py      checks the arguments, and reduces them to sizes
    orientation.py  reads the strides, and transposes the product if that suits the kernels
    blocking.py     the cost model: register tiles, blocks and slices
    plan.py         decides what is read in place and what is staged
    specs.py        spells the plan out in bytes, for the driver and the kernels
    driver.pyx      the loops, whose structs are in loops.pxd
    staging.pyx     a task's copies of what kernels cannot read in place

    descriptors.pyx the descriptors
    product.pyx     what the primitives share
    batches.pyx     finds a call's terms in arrays, sequences or tables of offsets
    primitives.pyx  the primitives and functions
    microkernel.pyx Brgemm as a C function
"""

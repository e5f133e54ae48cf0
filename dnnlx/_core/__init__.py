"""What every family shares.

arrays.pyx      `TensorDesc` and `Weights`; turns arguments into the arrays that drivers read
recycling.pyx   the memory of large results
checks.py       checks of options; dtypes.py and layout.py hold the rules for types and axes
values.pyx      `PostOp` and `Quant`, whose values may change from call to call
epilogue.py     checks those against a result, and builds their program
program.pyx     expressions, and their lowering to the programs that kernels run
formulas.py     each post-op as an expression, from elementary.py and polynomials.py

primitive.pyx   the base classes of descriptors and primitives, and the steps of a call
cache.pyx       the primitives that functions have made, under the keys of keys.pyx
verbose.py      reports each call

cpu.py          what plans know of the CPU
kernels.py      the kernels' specs, and `make`
products.py     the instructions and tiles of matrix products
dnnlx_jit.pyx   the binding of the C++ layer, whose argument structs are in native.pxd
threads.py      how many threads run a job

sizes.py        rounding and cutting counts
panels.py       the layout of packed weights, which packing.pyx writes and balancing.pyx scales
staging.py      the buffers through which a box passes; moves.pyx fills and empties them
boxes.pxd       lists of memory to prefetch
denormals.pyx   finds the values that bfloat16 products would lose
sliding.py      windows in NumPy, for pooling and normalization
"""

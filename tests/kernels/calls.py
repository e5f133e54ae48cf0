"""Makes kernels and calls them on NumPy arrays, through mirrors of the argument structs under include/dnnlx."""

import ctypes

import numpy as np

from dnnlx._core import cpu, kernels


def _struct(name, **fields):
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _words(names):
    return dict.fromkeys(names.split(), ctypes.c_int64)


Output = _struct("Output", **_words("dst operands offset row column"))
ARGS = {
    kernels.BrgemmSpec: _words("a b offsets batch m k resume suspend prefetch stack"),
    kernels.BrdgmmSpec: _words("a b offsets batch m resume suspend zero_points shifts first_column first_line"),
    kernels.ReorderSpec: _words("src m n"),
    kernels.TransformSpec: _words("src src_offsets dst_offsets n magnitude"),
}
AFTER_OUTPUT = {kernels.BrgemmSpec: _words("column_terms runs"), kernels.BrdgmmSpec: _words("runs")}
ARGS = {spec: _struct("Args", **fields, output=Output, **AFTER_OUTPUT.get(spec, {})) for spec, fields in ARGS.items()}


def _word(value):
    return value.ctypes.data if isinstance(value, np.ndarray) else value


def call(spec, dst, operands=(), *, offset=0, row=0, column=0, generated=True, **args):
    """Runs the kernel, which must be generated code unless the instruction set or `generated` says otherwise."""
    kernel = kernels.make(spec)
    assert (kernel.code_bytes > 0) == (generated and cpu.machine().isa != "portable")
    table = np.array([_word(operand) for operand in operands], np.int64)
    output = Output(_word(dst), _word(table), offset, row, column)
    struct = ARGS[type(spec)](**{name: _word(value) for name, value in args.items()}, output=output)
    kernel(ctypes.addressof(struct))
    return dst


def lanes(sums):
    return cpu.machine().lanes(sums)

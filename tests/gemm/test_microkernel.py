"""Brgemm called from C, Cython and Numba."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from helpers import assert_same, guarded, poisoned, run_python, small_integers

import dnnlx
from dnnlx import Brgemm, BrgemmDesc, Quant, Weights, post
from dnnlx._core.dtypes import F32, S8, S32

from .cases import TYPES, is_bytes, type_id, values

FIELDS = ["scratch", "a", "b", "offsets", "batch", "c", "out", "bias", "post_operands", "skip_rows", "row_mask"]
CALLER = """
#include <dnnlx.h>
void call(dnnlx_brgemm_function function, void* handle, void* scratch, void* a, void* b, void* offsets, int64_t batch,
          void* c, void* out, void* bias, void* post_operands, void* skip_rows, void* row_mask) {
    dnnlx_brgemm_args args = {.handle = handle, .scratch = scratch, .a = a, .b = b, .offsets = offsets, .batch = batch,
                              .c = c, .out = out, .bias = bias, .post_operands = post_operands,
                              .skip_rows = skip_rows, .row_mask = row_mask};
    function(&args);
}
"""


@pytest.fixture(scope="module")
def from_c(tmp_path_factory):
    library = tmp_path_factory.mktemp("c") / "caller.so"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{dnnlx.get_include()}"]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", library], input=CALLER, text=True, check=True)
    function = ctypes.CDLL(library).call
    function.argtypes, function.restype = [ctypes.c_int64] * (2 + len(FIELDS)), None

    def call(kernel, **args):
        args["scratch"] = guarded(np.full(kernel.scratch_bytes or 64, -1, S8))
        words = (args.get(name, 0) for name in FIELDS)
        function(kernel.address, kernel.handle, *(w if isinstance(w, int) else w.ctypes.data for w in words))
        return args["out"]

    return call


def operands(types, batch=5, m=7, n=37, k=10):
    rng = np.random.default_rng(0)
    return guarded(values(rng, (batch, m, k), types[0], types)), guarded(values(rng, (batch, k, n), types[1], types))


@pytest.mark.parametrize("types", TYPES[:8], ids=type_id)
def test_strided_offset_and_address_batches(isa, from_c, types):
    a, b = operands(types)
    bias = np.arange(37, dtype=types[0] if not is_bytes(types) else F32)
    primitive = Brgemm(BrgemmDesc(a, b, bias, quant=Quant(0.5, 3 if is_bytes(types) else None), post_ops=[post.relu()]))
    order = [4, 0, 0, 2]
    offsets = np.outer(order, (a.strides[0], b.strides[0]))
    addresses = offsets + np.array([a.ctypes.data, b.ctypes.data])
    for args, terms in [
        ({"a": a, "b": b}, range(5)),
        ({"a": a, "b": b}, range(0)),
        ({"a": a, "b": b, "offsets": offsets}, order),
        ({"offsets": addresses}, order),
    ]:
        result = from_c(primitive, **args, batch=len(terms), bias=bias, out=poisoned((7, 37), primitive.desc.dst_dtype))
        assert_same(result, primitive(a[terms], b[terms], bias))


def test_a_sliced_sum_has_the_bits_of_the_threaded_call(isa, from_c):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((256, 6, 48), F32), rng.standard_normal((256, 48, 16), F32)
    primitive = Brgemm(BrgemmDesc(a, b))
    assert_same(from_c(primitive, a=a, b=b, batch=256, out=poisoned((6, 16), F32)), primitive(a, b))


def test_c_masks_and_post_operands_within_a_larger_matrix(isa, from_c):
    (a, b), rng = operands(TYPES[0]), np.random.default_rng(1)
    whole, c, residual = (small_integers(rng, (7, 50), F32) for _ in range(3))
    skips, mask, before = rng.integers(0, 4, (5, 2)), np.arange(7) != 3, whole.copy()
    out, c, residual, factor = whole[:, 5:42], c[:, 5:42], residual[:, 5:42], np.arange(37, dtype=F32)
    options = {"c": c, "alpha": 2, "beta": -1, "skip_rows": skips, "row_mask": mask}
    primitive = Brgemm(
        BrgemmDesc(a, b, **options, post_ops=[post.mul(factor), post.add(0 * residual), post.sum()], out=out)
    )
    post_ops = [post.mul(factor), post.add(residual), post.sum()]
    dnnlx.reference.brgemm(a, b, **options, post_ops=post_ops, out=before[:, 5:42])
    pointers = np.array([0, residual.ctypes.data, 0])
    from_c(primitive, a=a, b=b, batch=5, c=c, out=out, post_operands=pointers, skip_rows=skips, row_mask=mask)
    assert_same(whole, before)


@pytest.mark.parametrize("types", TYPES[:8], ids=type_id)
@pytest.mark.parametrize("n", [5, 100])
def test_weights_are_packed_once_and_outlive_their_makers(isa, from_c, types, n):
    a, b = operands(types, n=n)
    kernel = Brgemm(BrgemmDesc(a, b)).with_weights(Weights(b))
    gc.collect()
    expected = dnnlx.reference.brgemm(a, b)
    assert_same(from_c(kernel, a=a, batch=5, out=poisoned(expected.shape, expected.dtype)), expected)
    offsets, expected = np.array([(0, 3), (a.strides[0], 1)]), dnnlx.reference.brgemm(a[:2], b[[3, 1]])
    assert_same(from_c(kernel, a=a, batch=2, offsets=offsets, out=poisoned(expected.shape, expected.dtype)), expected)


def test_threads_share_a_microkernel(from_c):
    a, b = operands(TYPES[5], batch=40, m=30, k=50)
    primitive = Brgemm(BrgemmDesc(a, b))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: from_c(primitive, a=a, b=b, batch=n, out=poisoned((30, 37), S32)), range(41))
    for count, result in enumerate(results):
        assert_same(result, primitive(a[:count], b[:count]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones((2, 3, 4), np.int64)}, TypeError, "reads a as float64"),
        ({"bias": np.ones(5)}, TypeError, "reads bias as float32"),
        ({"out": np.ones((3, 10), F32)[:, ::2]}, ValueError, r"needs out with strides \(5, 1\)"),
        ({"c": np.ones((3, 9), F32)[:, :5]}, ValueError, r"needs c with strides \(5, 1\)"),
        ({"a": np.ones((2, 0, 4), F32)}, ValueError, "not empty"),
    ],
)
def test_a_problem_that_needs_a_copy_has_no_address(changes, error, message):
    primitive = Brgemm(BrgemmDesc(**{"a": np.ones((2, 3, 4), F32), "b": np.ones((2, 4, 5), F32)} | changes))
    with pytest.raises(error, match=message):
        _ = primitive.address


def test_from_numba():
    a, b = operands(TYPES[0], batch=6)
    primitive, out = Brgemm(BrgemmDesc(a[:2], b[:2])), poisoned((3, 7, 37), F32)

    @numba.njit(nogil=True)
    def sum_pairs(brgemm, handle, scratch, a, b, out):
        args = np.zeros(12, np.int64)
        args[0], args[1], args[5] = handle, scratch.ctypes.data, 2
        for i in range(len(out)):
            args[2], args[3], args[7] = a[2 * i].ctypes.data, b[2 * i].ctypes.data, out[i].ctypes.data
            brgemm(args.ctypes.data)

    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(primitive.address)
    sum_pairs(function, primitive.handle, np.empty(primitive.scratch_bytes, S8), a, b, out)
    assert_same(out, (a @ b).reshape(3, 2, 7, 37).sum(1))


def test_the_cython_example(tmp_path):
    source = shutil.copy(Path(__file__).parents[2] / "examples" / "block_sparse.pyx", tmp_path)
    environment = {"CFLAGS": f"-O0 -g0 -I{dnnlx.get_include()}", "PYTHONPATH": str(Path(dnnlx.__file__).parents[1])}
    subprocess.run(
        [sys.executable, "-m", "Cython.Build.Cythonize", "-qi", source], env=os.environ | environment, check=True
    )
    script = f"""
        import sys
        import numpy as np
        from scipy.sparse import bsr_array
        sys.path.insert(0, {str(tmp_path)!r})
        from block_sparse import multiply

        rng = np.random.default_rng(0)
        present = np.kron(rng.random((6, 5)) < np.linspace(0, 1, 6)[:, None], np.ones((4, 8)))
        a, b, bias = (rng.integers(-3, 4, shape).astype("f4") for shape in ((24, 40), (40, 19), 19))
        a *= present
        print(np.array_equal(multiply(bsr_array(a, blocksize=(4, 8)), b, bias), np.maximum(a @ b + bias, 0)))
    """
    assert run_python(script) == "True"

# cython: boundscheck=False, wraparound=False
"""The primitives and functions of the matrix family."""

cimport cython
cimport numpy as cnp
from libcpp.string cimport string

from .._core.arrays cimport Weights, as_array, as_operand
from .._core.cache cimport Ref, cached, note_recent, remember, repeat_recent
from .._core.keys cimport key_array, key_int, key_option
from .._core.primitive cimport Primitive
from .._core.values cimport as_post_ops, key_values
from .batches cimport BatchProduct
from .descriptors cimport as_flag
from .product cimport Operands, Product, built

from .descriptors import BrdgmmDesc, BrgemmDesc, MatmulDesc
from .microkernel import Microkernel

cnp.import_array()


@cython.final
cdef class Matmul(Product):
    """`matmul` for one `MatmulDesc`."""

    descriptor = MatmulDesc

    def __call__(self, a, b, bias=None, *, post_ops=None, quant=None, out=None):
        cdef Product variant = self
        self.check_built()
        if type(b) is Weights:
            variant = self.variants.get(None) or self.add_variant(None, True, {})
        return unwrapped(variant.call((a, b), bias, post_ops, quant, out), out)

    cdef Py_ssize_t gather(self, tuple inputs, list arrays) except -1:
        cdef Operands operands = Operands.__new__(Operands)
        operands.a, operands.call.batch = self.a_form.conform(inputs[0], "a"), 1
        if self.weights:
            self.take_weights(operands, inputs[1])
        else:
            operands.b = self.b_form.conform(inputs[1], "b")
        arrays.append(operands)
        arrays.append(operands.a)
        arrays.append(operands.b)
        return 3


cdef object unwrapped(result, out):
    """The product of two vectors is a NumPy scalar."""
    return result[()] if out is None and not cnp.PyArray_NDIM(<cnp.ndarray>result) else result


@cython.final
cdef class Brdgmm(BatchProduct):
    """`brdgmm` for one `BrdgmmDesc`. The number of terms may change from call to call."""

    descriptor = BrdgmmDesc

    def __call__(self, a, b, bias=None, *, c=None, skip_rows=None, post_ops=None, quant=None, out=None):
        return self.dispatch(a, b, bias, c, skip_rows, None, None, True, post_ops, quant, out)


@cython.final
cdef class Brgemm(BatchProduct):
    """`brgemm` for one `BrgemmDesc`, and a microkernel for C, Cython and Numba: see dnnlx.h in `get_include()`.

    The number of terms may change from call to call. With `offsets`, a and b are base arrays, and term i starts
    `offsets[i]` elements into each. `epilogue=False` gives `alpha * sum + beta * c` in the type of the sums.
    """

    cdef object plain

    descriptor = BrgemmDesc

    def __call__(
        self, a, b, bias=None, *, c=None, skip_rows=None, row_mask=None, offsets=None, epilogue=None, post_ops=None,
        quant=None, out=None,
    ):
        cdef bint finishes = self.finishes if epilogue is None else as_flag(epilogue)
        return self.dispatch(a, b, bias, c, skip_rows, row_mask, offsets, finishes, post_ops, quant, out)

    cdef object microkernel(self):
        if self.plain is None:
            made = Microkernel(self, None)
            self.plain = self.plain or made  # another thread may have handed out its handle meanwhile
        return self.plain

    @property
    def address(self):
        """Of the function `void f(const dnnlx_brgemm_args*)`."""
        return self.microkernel().address

    @property
    def handle(self):
        """The first field of the function's arguments."""
        return self.microkernel().handle

    def with_weights(self, weights):
        """A microkernel that holds `weights` packed once. It ignores `b`, and each offset into b numbers a term."""
        if type(weights) is not Weights:
            raise TypeError(f"weights must be dnnlx.Weights, got {type(weights).__name__}")
        return Microkernel(self, weights)


cdef object keyed(string& key, value, str name):
    """An optional array."""
    value = None if value is None else as_array(value, name)
    key_array(key, value)
    return value


cdef object keyed_operand(string& key, value, str name, bint batched):
    """An array or `Weights`, or a sequence of terms, which is known by its length and its first."""
    if not (batched and isinstance(value, (list, tuple))):
        value = as_operand(value, name)
        key_array(key, value)
        return value
    key.push_back(c"L")
    key_int(key, len(value))
    key_array(key, as_array(value[0], name) if value else None)
    return value


cdef object multiply(function, a, b, bias, c, alpha, beta, skip_rows, row_mask, fpmath, post_ops, quant, dtype, out):
    """The first five options enter the key as they are."""
    cdef Ref[9] options = [
        <Ref>function, <Ref>alpha, <Ref>beta, <Ref>fpmath, <Ref>dtype, <Ref>c, <Ref>skip_rows, <Ref>row_mask, <Ref>quant
    ]
    if (result := repeat_recent(options, 9, a, b, bias, post_ops, out)) is not None:
        return result
    cdef string key
    cdef tuple ops = as_post_ops(post_ops)
    cdef bint batched = <str>function != "matmul"
    cdef int i
    for i in range(5):
        key_option(key, <object>options[i])
    key.push_back((skip_rows is None) + 2 * (row_mask is None))
    a, b = keyed_operand(key, a, "a", batched), keyed_operand(key, b, "b", batched)
    bias, c, target = keyed(key, bias, "bias"), keyed(key, c, "c"), keyed(key, out, "out")
    key_values(key, ops, quant)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        cls, more = (Brdgmm, {"c": c, "skip_rows": skip_rows}) if batched else (Matmul, {})
        if function == "brgemm":
            cls, more = Brgemm, more | {"alpha": alpha, "beta": beta, "row_mask": row_mask}
        desc = cls.descriptor(a, b, bias, fpmath=fpmath, post_ops=ops, quant=quant, dtype=dtype, out=target, **more)
        primitive = remember(key, built(cls, desc, type(b) is Weights))
    result = primitive.run((a, b, c, skip_rows, row_mask, None) if batched else (a, b), bias, ops, quant, out)
    note_recent(options, 9, a, b, primitive)
    return result


def matmul(a, b, bias=None, *, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
    """`epilogue(a @ b)`, with the shapes and broadcasting of `np.matmul`. `bias` has one value for each column."""
    result = multiply("matmul", a, b, bias, None, None, None, None, None, fpmath, post_ops, quant, dtype, out)
    return unwrapped(result, out)


def brgemm(
    a, b, bias=None, *, c=None, alpha=1.0, beta=1.0, skip_rows=None, row_mask=None, fpmath="strict", post_ops=(),
    quant=None, dtype=None, out=None,
):
    """`epilogue(alpha * sum(a[i] @ b[i] for i in range(batch)) + beta * c)`.

    `a` and `b` are 3-D arrays or sequences of 2-D arrays. `skip_rows[i] = (top, bottom)` treats that many rows of
    `a[i]` as absent. Where `row_mask` is false, `out` keeps its rows.
    """
    return multiply("brgemm", a, b, bias, c, alpha, beta, skip_rows, row_mask, fpmath, post_ops, quant, dtype, out)


def brdgmm(a, b, bias=None, *, c=None, skip_rows=None, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
    """`epilogue(sum(a[i] * b[i][None, :] for i in range(batch)) + c)`: `brgemm` with diagonal matrices for b.

    `a` is (batch, M, N) and `b` is (batch, N); either may be a sequence of its terms.
    """
    return multiply("brdgmm", a, b, bias, c, 1.0, 1.0, skip_rows, None, fpmath, post_ops, quant, dtype, out)

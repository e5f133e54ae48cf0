"""The descriptors of convolution and of its data gradient."""

from .._core.primitive cimport Descriptor

from .._core import checks
from .._core.arrays import TensorDesc, Weights
from .._core.dtypes import S32, product_types
from .._core.epilogue import Epilogue
from .._core.values import QUANT_FIELDS, Quant
from .geometry import ALGORITHMS, FPMATH, check_gradient, check_zero_points, forward_geometry, transposed_geometry


cdef class ConvolutionDesc(Descriptor):
    """Reads `src` and `w`: x to y, or dy to dx if `backward`."""

    cdef readonly object geometry, src, w
    cdef readonly str algorithm, fpmath
    cdef readonly bint backward, fresh_weights

    def _describe(self, geometry, backward, src, w, bias, algorithm, fpmath, dtype, out, **arguments):
        self.geometry, self.backward, self.src, self.w = geometry, backward, src, TensorDesc.of(w).stored_as(
            None, range(len(geometry.w_shape))
        )
        self.fresh_weights = not isinstance(w, (Weights, TensorDesc))  # only a hint: which plan to make first
        self.algorithm = checks.choice(algorithm, "algorithm", ALGORITHMS)
        self.fpmath = checks.choice(fpmath, "fpmath", FPMATH)
        sums, default = product_types(src.dtype, self.w.dtype)
        channels = (geometry.oc, geometry.ic) if backward else (geometry.ic, geometry.oc)
        check_zero_points(dict(zip(QUANT_FIELDS, (self.quant or Quant()).values)), sums == S32, *channels)
        epilogue = Epilogue(
            geometry.result(src, backward), sums, default, bias=bias, post_ops=self.post_ops, quant=self.quant,
            dtype=dtype, out=out, products=True,
        )
        self._end(
            epilogue, **arguments, w=self.w, bias=epilogue.bias, **geometry.options(), algorithm=self.algorithm,
            fpmath=self.fpmath, dtype=epilogue.dst.dtype, out=epilogue.out,
        )


cdef class ConvDesc(ConvolutionDesc):
    """A convolution. Takes the arguments of `conv`, with an array or a `TensorDesc` for each tensor."""

    def __init__(
        self, x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", padding_mode="zeros",
        layout=None, post_ops=(), quant=None, dtype=None, out=None, fpmath="strict",
    ):
        self._begin(post_ops, quant)
        x = TensorDesc.of(x, "x")
        w_shape = TensorDesc.of(w, "w").shape
        geometry = forward_geometry(x.shape, w_shape, stride, padding, dilation, groups, layout, padding_mode)
        self._describe(
            geometry, False, x, w, bias, algorithm, fpmath, dtype, out, x=x, padding=geometry.padding,
            padding_mode=geometry.padding_mode,
        )


cdef class ConvBackwardDataDesc(ConvolutionDesc):
    """A data gradient with an epilogue of its own. Takes the arguments of `conv_backward_data`."""

    def __init__(
        self, dy, w, x_shape, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", layout=None,
        post_ops=(), quant=None, dtype=None, out=None, fpmath="strict",
    ):
        self._begin(post_ops, quant)
        dy, x_shape = TensorDesc.of(dy, "dy"), checks.shape(x_shape, "x_shape")
        w_shape = TensorDesc.of(w, "w").shape
        geometry = forward_geometry(x_shape, w_shape, stride, padding, dilation, groups, layout, name="x_shape")
        check_gradient(geometry, dy)
        self._describe(
            geometry, True, dy, w, bias, algorithm, fpmath, dtype, out, dy=dy, x_shape=x_shape, padding=geometry.padding
        )

    @staticmethod
    def of(ConvDesc forward not None):
        """The gradient of `forward`'s sums: its bias, post-ops and scales play no part."""
        g, x = forward.geometry, forward.src
        if g.padding_mode != "zeros" and any([any(pair) for pair in g.padding]):
            raise ValueError(f"gradients need padding_mode 'zeros', got {g.padding_mode!r}; pad x with np.pad instead")
        dy_dtype = x.dtype if forward.epilogue.sums == S32 else product_types(x.dtype, forward.w.dtype)[1]
        cdef ConvolutionDesc backward = ConvBackwardDataDesc(
            TensorDesc(g.y_shape, dy_dtype, x.order), forward.w, g.x_shape, padding=g.padding, **g.options(),
            algorithm=forward.algorithm, fpmath=forward.fpmath,
        )
        backward.fresh_weights = forward.fresh_weights
        return backward


cdef class ConvTransposeDesc(ConvolutionDesc):
    """A transposed convolution, for `ConvBackwardData`. Takes the arguments of `conv_transpose`."""

    def __init__(
        self, x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", output_padding=0,
        layout=None, post_ops=(), quant=None, dtype=None, out=None, fpmath="strict",
    ):
        self._begin(post_ops, quant)
        x = TensorDesc.of(x, "x")
        w_shape = TensorDesc.of(w, "w").shape
        g = transposed_geometry(x.shape, w_shape, stride, padding, dilation, groups, layout, output_padding)
        if not isinstance(padding, str):
            padding = checks.padding_pairs(padding, g.y_size, g.kernel, g.stride)
        extra = checks.per_axis(output_padding, len(g.kernel), "output_padding", 0)
        self._describe(g, True, x, w, bias, algorithm, fpmath, dtype, out, x=x, padding=padding, output_padding=extra)

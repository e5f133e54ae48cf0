"""The descriptor of the weight gradient."""

from typing import Any

from ..._core import checks
from ..._core.arrays import TensorDesc
from ..._core.dtypes import F32, FLOATS, S32, DType, product_types, real_dtype
from ..._core.epilogue import Epilogue, Result
from ..._core.primitive import Descriptor
from ..descriptors import ConvBackwardDataDesc, ConvDesc
from ..geometry import ALGORITHMS, Geometry, check_gradient, forward_geometry


def as_pair(out: Any) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        came = f"{len(out)} items" if isinstance(out, (tuple, list)) else type(out).__name__
        raise TypeError(f"out must be a pair (dw, dbias), either of which may be None; got {came}")
    return out[0], out[1]


def _check_float(dtype: DType, name: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be one of {', '.join(map(str, FLOATS))}; got {dtype}")


class ConvBackwardWeightsDesc(Descriptor):
    """A weight gradient. Takes the arguments of `conv_backward_weights`, with a `TensorDesc` or array for each tensor.

    `epilogue` describes dw, and `bias_epilogue` dbias.
    """

    geometry: Geometry
    bias_epilogue: Epilogue

    def __init__(
        self,
        x: Any,
        dy: Any,
        w_shape: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        algorithm: str = "auto",
        layout: str | None = None,
        dtype: Any = None,
        out: Any = None,
    ) -> None:
        self._begin()
        x, dy, w_shape = TensorDesc.of(x, "x"), TensorDesc.of(dy, "dy"), checks.shape(w_shape, "w_shape")
        g = forward_geometry(x.shape, w_shape, stride, padding, dilation, groups, layout)
        check_gradient(g, dy)
        sums = product_types(x.dtype, dy.dtype)[0]
        sums = F32 if sums == S32 else sums
        if dtype is not None:
            _check_float(real_dtype(dtype, "dtype"), "dtype")
        for target in as_pair(out):
            _check_float(sums if target is None else TensorDesc.of(target, "out").dtype, "out")
        results = Result(w_shape, tuple(range(len(w_shape))), g.oc, 0), Result((g.oc,), (0,), g.oc, 0)
        dw, dbias = (Epilogue(r, sums, sums, dtype=dtype, out=o) for r, o in zip(results, as_pair(out), strict=True))
        algorithm = checks.choice(algorithm, "algorithm", ALGORITHMS)
        vars(self).update(geometry=g, bias_epilogue=dbias)
        same_type = dw.dst.dtype if dw.dst.dtype == dbias.dst.dtype else None
        outs = (dw.out, dbias.out) if dw.out or dbias.out else None
        self._end(
            dw,
            x=x,
            dy=dy,
            w_shape=w_shape,
            padding=g.padding,
            **g.options(),
            algorithm=algorithm,
            dtype=same_type,
            out=outs,
        )

    @classmethod
    def of(cls, forward: ConvDesc) -> "ConvBackwardWeightsDesc":
        """The gradient of `forward`'s sums: its bias, post-ops and scales play no part."""
        g, dy = forward.geometry, ConvBackwardDataDesc.of(forward).src
        return cls(forward.src, dy, g.w_shape, padding=g.padding, **g.options(), algorithm=forward.algorithm)

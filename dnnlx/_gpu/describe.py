"""Turns a checked descriptor, and the forms of a call's arrays, into a `Problem`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._core.arrays import TensorDesc
from .._core.dtypes import BYTES, S32
from .._core.epilogue import Reach, Slot
from .._core.layout import Layout, triple
from .._core.values import Quant
from .arrays import Form
from .epilogue import Translator
from .problem import Axis, Operand, Problem, Tensor

PER_CHANNEL = (0, 1, 0, 0, 0, 0)


def strides_of(desc: TensorDesc) -> list[int]:
    return [stride if extent > 1 else 0 for extent, stride in zip(desc.shape, desc.strides, strict=True)]


def tensor(form: Form, strides: Sequence[int], block: int = 1) -> Tensor:
    desc = form.desc
    return Tensor(desc.dtype, tuple(strides), block, form.alignment, desc.nbytes // desc.dtype.itemsize)


def image(form: Form, layout: Layout) -> Tensor:
    strides = strides_of(form.desc)
    n, c = (0 if axis is None else strides[axis] for axis in (layout.batch_axis, layout.channel_axis))
    spatial = triple(tuple(strides[axis] for axis in layout.spatial_axes), 0)
    return tensor(form, (n, c, *spatial, strides[-1] if layout.block else 0), layout.block or 1)


def weights(form: Form, groups: int, backward: bool) -> Tensor:
    """Backward, the channel axes change places and the kernel is read from its end."""
    outer, inner, *spatial = strides_of(form.desc)
    group, spatial = outer * (form.desc.shape[0] // groups), triple(tuple(spatial), 0)
    if not backward:
        return tensor(form, (group, outer, *spatial, inner))
    end = sum((extent - 1) * stride for extent, stride in zip(triple(form.desc.shape[2:]), spatial, strict=True))
    return replace(tensor(form, (group, inner, *(-stride for stride in spatial), outer)), first=end)


def operand(slot: Slot, form: Form | None, y: Tensor, layout: Layout) -> Operand:
    """`form` is None for a number."""
    if slot.reach == Reach.PREVIOUS:
        return replace(y, dtype=slot.dtype)
    if form is None:
        return slot.dtype
    if slot.reach == Reach.FULL:
        return image(form, layout)
    return tensor(form, (0, sum(strides_of(form.desc)), 0, 0, 0, 0))  # at most one axis is longer than 1


def zero_point(value: Any) -> Operand | None:
    return None if value is None else S32 if isinstance(value, float) else Tensor(S32, PER_CHANNEL)


def describe(desc: Any, x: Form, w: Form, y: Form, operands: Sequence[Form | None]) -> Problem:
    """`operands` has a form for each slot of the epilogue."""
    if x.desc.dtype not in BYTES or w.desc.dtype not in BYTES:
        raise TypeError(f"on a GPU, data and weights must be uint8 or int8, got {x.desc.dtype} and {w.desc.dtype}")
    if desc.algorithm == "winograd":
        raise ValueError("on a GPU, algorithm must be 'auto' or 'direct', got 'winograd'")
    g = desc.geometry
    ic, oc, size, out = (g.oc, g.ic, g.y_size, g.x_size) if desc.backward else (g.ic, g.oc, g.x_size, g.y_size)
    make, before = Axis.transposed if desc.backward else Axis.forward, (pair[0] for pair in g.padding)
    dilation = (spacing if taps > 1 else 1 for taps, spacing in zip(g.kernel, g.dilation, strict=True))
    axes = triple(tuple(map(make, size, out, g.kernel, g.stride, dilation, before)), Axis())
    result = image(y, g.layout)
    values = tuple(operand(s, form, result, g.layout) for s, form in zip(desc.epilogue.slots, operands, strict=True))
    source, code = image(x, g.layout), Translator(desc.epilogue, values).code()
    tensors = source, weights(w, g.groups, desc.backward), result
    problem = Problem(g.n, g.groups, ic // g.groups, oc // g.groups, axes, *tensors, code, values)
    if x.desc.size == 0:  # all is padding
        return replace(problem, ic=1, axes=tuple(replace(axis, size=0) for axis in axes))
    source_zero, weight_zero = (zero_point((desc.quant or Quant()).values[position]) for position in (1, 3))
    return replace(problem, source_zero=source_zero, weight_zero=weight_zero, padding_mode=g.padding_mode)

"""A problem's kernels on one device, and the binding of a call's arrays to them."""

from collections.abc import Sequence
from ctypes import c_float, c_int32
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._conv.primitives import Conv, ConvBackwardData
from .._core.arrays import TensorDesc, Weights
from .._core.dtypes import S32, DType
from .._core.epilogue import BIAS, QUANT, Reach, Slot
from .._core.panels import ceil_div
from .._core.values import PostOp, Quant
from .arrays import HOST, Form
from .choose import choose
from .describe import describe
from .engine import Bounded, Engine, Kernels, Memory, Pointer
from .epilogue import is_inverted
from .plan import Plan
from .problem import Tensor

X, W, OUT, BIAS_ARRAY = range(4)  # a call's arrays; the operands of its post-ops follow
LARGEST_CONSTANT, MOST_CONSTANTS = 32 << 10, 512

#: Small host arrays on devices. They are found by their contents, so a warm call copies nothing.
constants: Bounded[Memory] = Bounded(MOST_CONSTANTS)


class Call:
    """The memory that one call holds until its launch. Temporary memory is then freed in stream order."""

    __slots__ = ("cached", "engine", "stream", "temporary")

    def __init__(self, engine: Engine, stream: Any) -> None:
        self.engine, self.stream = engine, stream
        self.temporary: list[Memory] = []
        self.cached: list[object] = []

    def allocate(self, size: int) -> Pointer:
        self.temporary.append(memory := self.engine.allocate(size, self.stream))
        return memory.pointer

    def upload(self, array: np.ndarray) -> Pointer:
        self.engine.copy(pointer := self.allocate(array.nbytes), array, array.nbytes, self.stream)
        return pointer

    def set_aside(self, pointer: Pointer, desc: TensorDesc) -> Pointer:
        """A copy of a device array, aligned to 16 bytes."""
        moved, lead = self.engine.moved, desc.lead_bytes
        copy = moved(self.allocate(desc.nbytes + 16), lead + -lead % 16)
        self.engine.copy(moved(copy, -lead), moved(pointer, -lead), desc.nbytes, self.stream)
        return copy

    def argument(self, value: Any, dtype: DType) -> Any:
        """A number or a host array, as a kernel takes it."""
        if type(value) is float:
            return c_int32(int(value)) if dtype.kind == "i" else c_float(value)
        key = value.nbytes <= LARGEST_CONSTANT and (self.engine, value.dtype, dtype, value.tobytes())
        if (memory := constants.get(key)) is None:
            with np.errstate(all="ignore"):
                value = value.astype(dtype, order="C", copy=False)
            if not key:
                return self.upload(value)
            memory = self.engine.allocate(value.nbytes)
            self.engine.copy(memory.pointer, value, value.nbytes, self.stream)
            self.engine.synchronize(self.stream)  # any stream may read it next
            constants.add(key, memory)
        self.cached.append(memory)
        return memory.pointer


class Source(NamedTuple):
    """Where a call holds the value of one slot of the epilogue."""

    slot: Slot
    array: int | None  # its place among the call's arrays, if it is on the device
    inverted: bool


class Variant(NamedTuple):
    """A plan for weights in so many parts; their zero point decides how many."""

    plan: Plan
    kernels: Kernels
    key: object  # of the packed weights


class GpuPrimitive:
    """`forms` describes a call's arrays, and `places` tells which is the operand of each step of the epilogue."""

    def __init__(self, desc: Any, engine: Engine, forms: dict[int, Form], places: dict[int, int]) -> None:
        epilogue = desc.epilogue
        if OUT not in forms and epilogue.needs_out:
            raise ValueError("out must be given: post.sum adds what it holds")
        self.desc, self.engine, self.dst, self.x, self.w = desc, engine, epilogue.dst, forms[X], forms[W]
        self.on_device = {place: form for place, form in forms.items() if form.library is not HOST}
        self.y = self.on_device.get(OUT, Form(HOST, None, self.dst))
        if self.y.desc.repeats:
            raise ValueError(f"out must not repeat elements, but has strides {self.y.desc.strides}")
        self.sources, operands = [], []
        for slot in epilogue.slots:
            place = places.get(slot.step) if slot.position == 0 else None
            array = OUT if slot.reach == Reach.PREVIOUS else place if place in self.on_device else None
            self.sources.append(Source(slot, array, is_inverted(slot, epilogue)))
            uploaded = None if slot.shape is None else Form(HOST, None, TensorDesc(slot.shape, slot.dtype))
            operands.append(uploaded if array is None else self.on_device.get(array))
        # The arrays that the kernel reads while it writes `out`. An operand laid out like it may be `out` itself.
        self.read = [
            (place, form.desc, place != X and form.desc == self.y.desc)
            for place, form in self.on_device.items()
            if OUT in self.on_device and place not in (W, OUT)
        ]
        self.problem = describe(desc, self.x, self.w, self.y, operands)
        self.variants: dict[int, Variant] = {}
        self.impl = f"empty:{engine.name}"

    @property
    def counterpart(self) -> type:
        """The CPU's primitive, by whose reference verify() judges this one."""
        return ConvBackwardData if self.desc.backward else Conv

    def __repr__(self) -> str:
        return repr(self.desc)

    def stream(self, given: Any, arrays: Sequence[Any]) -> Any:
        """By default, that of the first array on the device."""
        if given is not None:
            return self.engine.stream(given)
        for place, form in self.on_device.items():
            return form.library.stream(arrays[place], form.place)
        return self.engine.default_stream

    def __call__(
        self, arrays: list[Any], pointers: list[Any], post_ops: tuple[PostOp, ...], quant: Quant | None, stream: Any
    ) -> Any:
        """The pointer of an array in main memory is the array."""
        engine, out = self.engine, arrays[OUT]
        if out is None:
            out = self.x.library.empty(self.dst, arrays[X], stream)
            pointers[OUT] = self.x.library.look(out)[1]
        if not self.dst.size:
            return out
        call = Call(engine, stream)
        with engine:
            engine.await_arrays(arrays, stream)
            if type(out) is not np.ndarray:
                self.launch(call, pointers, post_ops, quant)
                engine.mark_written(out, stream)
                return out
            reads_out = self.desc.epilogue.needs_out
            pointers[OUT] = call.upload(self.dst.conform(out, "out")) if reads_out else call.allocate(self.dst.nbytes)
            self.launch(call, pointers, post_ops, quant)
            dense = out if TensorDesc.in_place(out) == self.dst and out.dtype.isnative else self.dst.empty()
            engine.copy(dense, pointers[OUT], dense.nbytes, stream)
        if dense is not out:
            np.copyto(out, dense)
        return out

    def launch(self, call: Call, pointers: list[Any], post_ops: tuple[PostOp, ...], quant: Any) -> None:
        y = pointers[OUT]
        for place, desc, alike in self.read:
            gap = self.engine.distance(pointers[place], y) + desc.lead_bytes - self.y.desc.lead_bytes
            if -self.y.desc.nbytes < gap < desc.nbytes and not (alike and gap == 0):
                pointers[place] = call.set_aside(pointers[place], desc)
        x = pointers[X] if X in self.on_device else call.upload(self.x.desc.conform(pointers[X], "x"))

        parts, zeros = self.zero_points(quant)
        values = [call.argument(zero, S32) for zero in zeros if zero is not None]
        for slot, array, inverted in self.sources:
            if array is not None:
                values.append(pointers[array])
            elif slot.step == BIAS:
                values.append(call.argument(pointers[BIAS_ARRAY], slot.dtype))
            else:
                value = (quant if slot.step == QUANT else post_ops[slot.step]).values[slot.position]
                values.append(call.argument(1 / value if inverted else value, slot.dtype))

        variant = self.variants.get(parts) or self.prepare(parts)
        packed = self.packed(call, variant, pointers[W], zeros, (y, *values))
        call.cached.append(variant)
        self.engine.keep_for_graph(call.stream, call.cached)
        variant.kernels.convolve(call.stream, (x, packed, y, *values))

    def zero_points(self, quant: Any) -> tuple[int, tuple[Any, Any]]:
        """The signed bytes that a weight less its zero point takes, and the source's and the weights' zero points."""
        problem = self.problem
        source = None if problem.source_zero is None else quant.values[1]
        weight = None if problem.weight_zero is None else quant.values[3]
        if source is not None:
            extremes(source, problem.x, "src_zero_point")
        below, above = extremes(weight, problem.w, "weight_zero_point")
        return max(ceil_div(below, 128), ceil_div(above, 127)), (source, weight)

    def prepare(self, parts: int) -> Variant:
        plan = choose(replace(self.problem, parts=parts), self.engine.target)
        variant = Variant(plan, self.engine.build(plan), (self.engine, repr(plan.packing)))
        self.impl = f"{plan.name}:{self.engine.name}"
        return self.variants.setdefault(parts, variant)

    def packed(self, call: Call, variant: Variant, w: Any, zeros: tuple[Any, Any], rest: tuple[Any, ...]) -> Pointer:
        """The weights in the plan's order. `Weights` keep a copy for each order, made for the latest zero points."""

        def pack(plain: Any, to: Pointer) -> Pointer:
            plain = plain if W in self.on_device else call.upload(self.w.desc.conform(plain, "w"))
            variant.kernels.pack(call.stream, (plain, to, *rest))
            return to

        if type(w) is not Weights:
            return pack(w, call.allocate(variant.plan.packed_bytes))
        source, weight = (zero.tobytes() if type(zero) is np.ndarray else zero for zero in zeros)
        built_in = type(source) is bytes and source, weight  # a scalar source zero point is applied at run time
        known, memory = w.packed.get(variant.key, (None, None))
        if known != built_in:
            memory = self.engine.allocate(variant.plan.packed_bytes)
            pack(w.array, memory.pointer)
            self.engine.synchronize(call.stream)  # any stream may read them next
            w.packed[variant.key] = built_in, memory
        call.cached.append(memory)
        return memory.pointer


def extremes(zero_point: Any, tensor: Tensor, name: str) -> tuple[int, int]:
    """How far the tensor's values can lie below and above their zero points."""
    low = -128 if tensor.dtype.kind == "i" else 0
    least, most = (zero_point.min(), zero_point.max()) if type(zero_point) is np.ndarray else (zero_point or 0,) * 2
    if least < low or most > low + 255:
        raise ValueError(f"on a GPU, {name} must lie in the range of {tensor.dtype}, got {zero_point}")
    return int(most) - low, low + 255 - int(least)

"""Checks an epilogue's arguments against the result, and builds its program."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from .arrays import TensorDesc
from .dtypes import BYTES, F32, F64, NATIVE, S32, DType, is_integer, readable, real_dtype
from .formulas import EXACT_ON_INTEGERS, add, apply, subtract
from .kernels import EpilogueSpec, Operand, Spread
from .program import Value, fma, lower, read, to_float
from .values import BOTH_SCALES, INVERSE_HIGH, INVERSE_LOW, QUANT_FIELDS, PostOp, Quant

MOST_POST_OPS = 32
ADDRESS_SPACE = 2**47  # bytes; a larger result is refused before any time goes into planning it
DRIVER_OPERANDS = 4  # the first operands of every kernel are left to its driver


class Reach(Enum):
    """How an operand varies over the result."""

    SCALAR = 0
    CHANNEL = 1  # one value for each channel, or column
    ROW = 2  # one value for each row of a matrix
    FULL = 3  # laid out like the result
    PREVIOUS = 4  # what the result held


class Slot(NamedTuple):
    """One operand, and where a call's arguments hold it."""

    name: str
    step: int  # BIAS, QUANT, or the number of a post-op
    position: int  # within the values of the Quant or post-op
    reach: Reach
    dtype: DType  # as kernels read it
    shape: tuple[int, ...] | None  # as it is given; None for a number


BIAS, QUANT = -2, -1


class Result(NamedTuple):
    """The axes of a result, as an epilogue needs them."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # of a new result
    channels: int
    channel_axis: int | None  # None if there is none, or if the channels are blocked
    is_matrix: bool = False  # operands broadcast at any rank, and may vary by row


class Epilogue:
    """What happens to a family's sums, as far as it is known before the values arrive.

    `sums` is float32, float64 or int32, and `default` the result's type if nothing else decides it. With `products`,
    the driver subtracts the source's and the weights' zero points, and an int32 default gives way to float32 where
    there is a scale, bias or post-op. Otherwise there are no weights, and the program subtracts the source's.
    """

    def __init__(
        self,
        result: Result,
        sums: DType,
        default: DType,
        *,
        bias: Any = None,
        post_ops: tuple[PostOp, ...] = (),
        quant: Quant | None = None,
        dtype: Any = None,
        out: Any = None,
        products: bool = False,
    ) -> None:
        if len(post_ops) > MOST_POST_OPS:
            raise ValueError(f"post_ops may hold at most {MOST_POST_OPS} post-ops, got {len(post_ops)}")
        self.result, self.sums, self.products = result, sums, products
        self.real = F64 if sums == F64 else F32
        self.quant_values = dict(zip(QUANT_FIELDS, (quant or Quant()).values, strict=False))
        self.given = frozenset(name for name, value in self.quant_values.items() if value is not None)
        self.scaled = any(name.endswith("scale") for name in self.given)
        self.bias = None if bias is None else TensorDesc.of(bias, "bias")
        self.out = None if out is None else TensorDesc.of(out, "out")
        if products and default == S32 and (self.scaled or bias is not None or post_ops):
            default = F32
        self.dst = TensorDesc(result.shape, self._dst_dtype(dtype, default), (self.out or result).order)
        if self.dst.nbytes >= ADDRESS_SPACE:
            raise MemoryError(f"a result of shape {result.shape} is too large for memory")
        self.steps = tuple((op.name, op.has_operand, len(op.values)) for op in post_ops)
        self.slots: list[Slot] = []
        self._add_bias()
        self._add_quant()
        if quant and self.real == F32:
            self._use_prepared_scales(quant)
        for step, op in enumerate(post_ops):
            self._add_post_op(step, op)
        del self.quant_values  # the cache must not keep the caller's arrays alive

    @property
    def needs_out(self) -> bool:
        return any(slot.reach == Reach.PREVIOUS for slot in self.slots)

    @property
    def by_channel(self) -> bool:
        return any(slot.reach == Reach.CHANNEL for slot in self.slots)

    @property
    def reads_result_sized_operand(self) -> bool:
        """Which could be the result itself."""
        return any(slot.reach in (Reach.FULL, Reach.PREVIOUS) for slot in self.slots)

    def _dst_dtype(self, dtype: Any, default: DType) -> DType:
        chosen = self.out.dtype if self.out else default
        if dtype is not None:
            chosen = real_dtype(dtype, "dtype")
            if self.out and self.out.dtype != chosen:
                raise TypeError(f"out has type {self.out.dtype}, but dtype asks for {chosen}; leave one of them out")
        if self.out and self.out.shape != self.result.shape:
            raise ValueError(f"out must have shape {self.result.shape}, got {self.out.shape}")
        if chosen not in NATIVE and chosen != default:
            name = "dtype" if dtype is not None else "out"
            raise TypeError(f"{name} must be one of {', '.join(map(str, NATIVE))}; got {chosen}")
        return chosen

    def _add_bias(self) -> None:
        if self.bias is None:
            return
        if self.bias.shape != (self.result.channels,):
            raise ValueError(f"bias must have shape ({self.result.channels},), got {self.bias.shape}")
        if is_integer(self.bias.dtype) and self.scaled:
            raise TypeError(
                f"bias is in real units, so beside scales it must be a float, got {self.bias.dtype}; "
                "convert a quantized bias with bias * src_scale * weight_scale"
            )
        dtype = S32 if is_integer(self.bias.dtype) and self.sums == S32 else readable(self.bias.dtype, self.real)
        self.slots.append(Slot("bias", BIAS, 0, Reach.CHANNEL, dtype, self.bias.shape))

    def _add_quant(self) -> None:
        for index, (name, value) in enumerate(self.quant_values.items()):
            if name.startswith("weight") and value is not None and not self.products:
                raise ValueError(f"quant has a {name}, but this function has no weights")
            if value is None or (self.products and name in ("src_zero_point", "weight_zero_point")):
                continue
            shape = getattr(value, "shape", None)
            reach = self._reach(name, shape)
            by_row = name == "src_scale" and self.result.is_matrix
            if reach == Reach.FULL or (reach == Reach.ROW and not by_row) or (reach == Reach.CHANNEL and by_row):
                fits = f"({self.result.shape[-2:][0]}, 1), one a row" if by_row else f"({self.result.channels},)"
                raise ValueError(f"{name} must be a scalar or have shape {fits}; got shape {shape}")
            if name == "src_scale" and reach == Reach.CHANNEL and self.products:
                raise ValueError(f"src_scale must be a scalar, since the sum runs over its channels; got shape {shape}")
            exact = name.endswith("point") and (self.sums == S32 or (self.sums == F32 and shape is not None))
            self.slots.append(Slot(name, QUANT, index, reach, S32 if exact else self.real, shape))

    def _use_prepared_scales(self, quant: Quant) -> None:
        """The product of two scales, and for an integer result dst_scale's inverse, since a division is slow."""
        slots = {slot.name: slot for slot in self.slots}
        src, weight, dst = (slots.get(f"{tensor}_scale") for tensor in ("src", "weight", "dst"))
        if src and weight and src.shape is None:
            slots["weight_scale"] = weight._replace(position=BOTH_SCALES)
            del slots["src_scale"]
        if dst and is_integer(self.dst.dtype) and quant.values[INVERSE_HIGH] is not None:
            slots["dst_scale"] = dst._replace(name="1 / dst_scale", position=INVERSE_HIGH)
            slots["rest"] = dst._replace(name="1 / dst_scale", position=INVERSE_LOW)
        self.slots = list(slots.values())

    def _add_post_op(self, step: int, op: PostOp) -> None:
        for index, value in enumerate(op.values):
            name = f"post_ops[{step}]" + (("", " scale", " zero_point")[index] if op.has_operand else "")
            if op.name == "sum" and index == 0:
                self.slots.append(Slot(name, step, index, Reach.PREVIOUS, self._previous_dtype(op), None))
            elif isinstance(value, float):
                self.slots.append(Slot(name, step, index, Reach.SCALAR, self.real, None))
            elif value is not None:
                given = TensorDesc.of(value, name).dtype
                if index == 0 and given in BYTES and self.scaled and op.values[1] is None:
                    raise ValueError(
                        f"{name} has an 8-bit operand in a call with scales; give its scale= (1 if it has none)"
                    )
                self.slots.append(
                    Slot(name, step, index, self._reach(name, value.shape), readable(given, self.real), value.shape)
                )

    def _previous_dtype(self, op: PostOp) -> DType:
        dtype = op.read_as or self.dst.dtype
        if dtype not in NATIVE or dtype.itemsize != self.dst.dtype.itemsize:
            raise TypeError(f"post.sum cannot read an out of {self.dst.dtype} as {dtype}; the sizes must be equal")
        return dtype

    def _reach(self, name: str, shape: tuple[int, ...] | None) -> Reach:
        full, rank = self.result.shape, len(self.result.shape)
        if shape is None or shape in ((), (1,)):
            return Reach.SCALAR
        if shape == (self.result.channels,):
            return Reach.CHANNEL
        padded = (1,) * (rank - len(shape)) + shape if self.result.is_matrix else shape
        if len(padded) != rank or any(given not in (1, extent) for given, extent in zip(padded, full, strict=True)):
            raise ValueError(
                f"{name} must be a scalar, have shape ({self.result.channels},) for the channels, or broadcast to "
                f"{full}{'' if self.result.is_matrix else ' at the same rank'}; got shape {shape}"
            )
        varying = [axis for axis, extent in enumerate(padded) if extent != 1]
        if not varying:
            return Reach.SCALAR
        if varying == [self.result.channel_axis]:
            return Reach.CHANNEL
        return Reach.ROW if self.result.is_matrix and varying == [rank - 2] else Reach.FULL

    def build(self, sums: Value, first_input: int = 1 + DRIVER_OPERANDS) -> Value:
        """The result before rounding. Slot i is input `first_input + i`."""
        numbers = {(slot.step, slot.position): number for number, slot in enumerate(self.slots)}

        def operand(step: int, index: int, exact: bool = False) -> Value | None:
            if (number := numbers.get((step, index))) is None:
                return None
            return read(first_input + number, exact and is_integer(self.slots[number].dtype))

        def quant(name: str, exact: bool = False) -> Value | None:
            return operand(QUANT, QUANT_FIELDS.index(name), exact)

        # int32 saturates, so a value on its way to a float result leaves it early. Only a bias wraps with the sum.
        x, whole = sums, is_integer(self.dst.dtype)
        if zero_point := quant("src_zero_point", x.integer and whole):
            x = subtract(x, zero_point)
        src_scale, weight_scale = quant("src_scale"), quant("weight_scale") or operand(QUANT, BOTH_SCALES)
        scale = src_scale * weight_scale if src_scale and weight_scale else src_scale or weight_scale
        bias = operand(BIAS, 0, x.integer and not scale)
        x = fma(x, scale, bias) if scale and bias else x * scale if scale else x + bias if bias else x
        for step, (name, has_operand, count) in enumerate(self.steps):
            values = [operand(step, index) for index in range(count)]
            if has_operand:
                _, scale, zero_point = values
                exact = x.integer and whole and name in EXACT_ON_INTEGERS and not scale and not zero_point
                y = operand(step, 0, exact)
                assert y
                y = y - zero_point if zero_point else y
                if scale and name in ("add", "sum"):
                    x = fma(y, scale, x)
                    continue
                values = [y * scale if scale else y]
            x = apply(name, x, self.real, *values)
        if scale := quant("dst_scale"):
            x = x / scale
        if (high := operand(QUANT, INVERSE_HIGH)) and (low := operand(QUANT, INVERSE_LOW)):
            x = to_float(x)
            x = fma(x, high, x * low)
        if zero_point := quant("dst_zero_point", x.integer and whole):
            x = add(x, zero_point)
        return x

    def spec(
        self,
        row_stride: int,
        *,
        channel: Spread = Spread.PER_COLUMN,
        row: Spread = Spread.PER_ROW,
        sums: DType | None = None,
        prologue: Callable[[Value], Value] | None = None,
        driver_operands: tuple[Operand, ...] = (),
        stream: bool = False,
    ) -> EpilogueSpec:
        """The epilogue of a kernel that meets the result's channels as `channel` says, and a matrix's rows as `row`.

        `prologue` corrects the sum first; it may read `driver_operands` as inputs 1 to DRIVER_OPERANDS.
        """
        sums = sums or self.sums
        first = read(0, sums == S32)
        program = lower([self.build(prologue(first) if prologue else first)], first)
        spreads = {Reach.SCALAR: Spread.SCALAR, Reach.CHANNEL: channel, Reach.ROW: row}
        unused = (Operand(S32, Spread.SCALAR),) * (DRIVER_OPERANDS - len(driver_operands))
        operands = (Operand(slot.dtype, spreads.get(slot.reach, Spread.FULL)) for slot in self.slots)
        return EpilogueSpec(program, (*driver_operands, *unused, *operands), sums, self.dst.dtype, row_stride, stream)

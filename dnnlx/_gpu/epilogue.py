"""Translates an epilogue's program to C."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .._core.dtypes import BF16, BYTES, F16, S32, U8, DType, is_integer
from .._core.epilogue import Epilogue
from .._core.program import Value, read, schedule
from .problem import Code, Operand, Tensor, c_type, element

ON_FLOATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "fma": "fma({}, {}, {})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs": "fabs({})",
    "sqrt": "sqrt({})",
    "round": "rint({})",
    "pow2": "as_float(((uint)nearest_int({}) + 127) << 23)",
    "exponent": "(float)((int)(as_uint({}) >> 23) - 127)",
    "if_less": "{} < {} ? {} : {}",
    "if_equal": "{} == {} ? {} : {}",
    "to_float": "(float){}",
}
ON_INTEGERS = {
    "add": "(uint){} + {}",
    "sub": "(uint){} - {}",
    "mul": "(uint){} * {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "shift_left": "(uint){} << {bits}",
    "shift_right": "{} >> {bits}",
}
WITH_BOUND = {"min": "at_most({}, {})", "max": "at_least({}, {})"}
HALVES = {F16: "half", BF16: "bfloat"}
UNIFORM, CHANNEL, POINT = range(3)  # how often a value changes


def stored(value: str, integer: bool, dtype: DType) -> str:
    """`value` as a result of `dtype`. The kernels saturate bytes themselves, as they pack them."""
    if not is_integer(dtype):
        return f"to_{HALVES[dtype]}({value})" if dtype in HALVES else value
    value = value if integer else f"nearest_int({value})"
    return value if dtype in (*BYTES, S32) else f"min(max({value}, {np.iinfo(dtype).min}), {np.iinfo(dtype).max})"


def fused(result: Value) -> Value:
    """The program with an fma for each product that is only added. Formulas that need a product's rounding error use
    the product twice, so they are left alone."""
    order = schedule([result])
    uses = Counter(arg for value in order for arg in value.args)
    new: dict[Value, Value] = {}
    for value in order:
        op, args = value.op, tuple(new[arg] for arg in value.args)
        if op == "add" and not value.integer:
            for i in (i for i in (0, 1) if args[i].op == "mul" and uses[value.args[i]] == 1):
                op, args = "fma", (*args[i].args, args[1 - i])
                break
        new[value] = Value(op, args, value.value, value.integer)
    return new[result]


def for_uint8(value: Value) -> Value:
    """Without a final ReLU or rounding, which the conversion makes anyway. That also keeps NVIDIA's assembler (13.0
    to 13.5 at least) from folding the ReLU into the conversion, as an instruction that an H100 finds illegal."""
    while value.op == "round" or (value.op == "max" and (value.args[0].op, value.args[0].value) == ("constant", 0)):
        value = value.args[-1]
    return value


class Translator:
    """Each value is computed as seldom as it changes: what depends only on the channel is kept in a `Channel`."""

    def __init__(self, epilogue: Epilogue, operands: Sequence[Operand]) -> None:
        self.operands, self.dtype = operands, epilogue.dst.dtype
        result = epilogue.build(read(0, integer=True), first_input=1)
        self.result = fused(for_uint8(result) if self.dtype == U8 else result)
        self.names = {value: f"v{i}" for i, value in enumerate(schedule([self.result])) if value.op != "output"}
        self.level: dict[Value, int] = {}
        for value in self.names:
            self.level[value] = self.input_level(value) if value.op == "input" else self.highest(value.args)

    def highest(self, values: Sequence[Value]) -> int:
        return max((self.level[value] for value in values), default=UNIFORM)

    def input_level(self, value: Value) -> int:
        if value.value == 0:
            return POINT
        operand = self.operands[int(value.value) - 1]
        return UNIFORM if not isinstance(operand, Tensor) else CHANNEL if operand.per_channel else POINT

    def load(self, number: int) -> str:
        if number == 0:
            return "(int)sums[j]"
        operand = self.operands[number - 1]
        if not isinstance(operand, Tensor):
            return f"a.operand{number}"
        bits = element(f"operand{number}", operand) if operand.per_channel else f"run{number}.value[j]"
        return f"from_{HALVES[operand.dtype]}({bits})" if operand.dtype in HALVES else bits

    def expression(self, value: Value) -> str:
        if value.op == "input":
            return self.load(int(value.value))
        if value.op == "constant":
            return str(int(value.value)) if value.integer else f"as_float({np.float32(value.value).view('u4')}u)"
        form = (ON_INTEGERS if value.integer else ON_FLOATS)[value.op]
        if value.op in WITH_BOUND and not value.integer and self.level[value.args[0]] == UNIFORM:
            form = WITH_BOUND[value.op]
        return form.format(*(self.names[arg] for arg in value.args), bits=int(value.value))

    def define(self, value: Value, expression: str = "") -> str:
        return (
            f"const {'int' if value.integer else 'float'} {self.names[value]} = {expression or self.expression(value)};"
        )

    def code(self) -> Code:
        uniform, per_channel, per_point = ([v for v in self.names if self.level[v] == i] for i in range(3))
        kept = [value for value in per_channel if any(value in user.args for user in per_point)]
        runs = {i: op for i, op in enumerate(self.operands, 1) if isinstance(op, Tensor) and not op.per_channel}
        lines = [
            "FN void load_channel_values(Args a, uint c, Channel* channel) {",
            *map(self.define, uniform + per_channel),
            *(f"channel->word[{i}] = {'' if v.integer else 'as_uint'}({self.names[v]});" for i, v in enumerate(kept)),
            "}",
            f"#define RESULT {'int' if self.dtype in BYTES else 'Y_TYPE'}",
            "FN void epilogue(Args a, const Channel* channels, const uint* sums, Point p, uint c, RESULT* result) {",
            *(
                f"LOAD_RUN(run{i}, {c_type(op.dtype)}, {op.vector()}, {element(f'operand{i}', op, 'channel')});"
                for i, op in runs.items()
            ),
            "EACH(j, RUN) {",
            *map(self.define, uniform),
            *(self.define(v, f"{'' if v.integer else 'as_float'}(channels[j].word[{i}])") for i, v in enumerate(kept)),
            *map(self.define, per_point),
            f"result[j] = {stored(self.names[self.result], self.result.integer, self.dtype)};",
            "}}",
        ]
        return Code("\n".join(lines), len(kept), len(per_point))

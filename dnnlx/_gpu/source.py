"""Writes the source of a plan's two kernels, `pack` and `convolve`: constants, the epilogue, and files of kernels/."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from math import prod

from .._core.sizes import round_up
from .plan import Plan
from .problem import Tensor, at, c_type, element, offset

PACK_THREADS = 64
FILES = {"gemm": ("tile", "input", "gemm"), "first": ("tile", "first"), "depthwise": ("depthwise",)}
AXIS_CONSTANTS = (
    *("size", "out", "kernel", "dilation", "start", "stride", "step", "shift"),
    *("grid", "phases", "origin", "lead", "span", "taps"),
)
PLAN_CONSTANTS = (
    *("groups", "ic", "oc", "ic_padded", "oc_padded", "taps_w_padded", "terms", "run", "x_vector", "channel_words"),
    *("warps_m", "warps_k", "pieces", "bn", "bk", "stages", "resident", "band"),
    *("images", "staged", "strip_loads", "x_points", "y_points", "y_vector", "exchanges", "point_words"),
    *("threads", "shared_bytes", "blocks_per_unit", "walkers"),
)


@cache
def kernel_file(name: str) -> str:
    return f'#line 1 "{name}.h"\n' + files(__package__).joinpath("kernels", f"{name}.h").read_text()


def constants(plan: Plan) -> dict[str, int | str]:
    problem, target = plan.problem, plan.target
    x, w, y = problem.x, problem.w, problem.y
    tensors = [x, w, y, *(value for value in problem.values.values() if isinstance(value, Tensor))]
    counts = plan.points, problem.batch * prod(axis.size for axis in problem.axes), plan.blocks * plan.threads
    wide = max(*counts, plan.packed_bytes, *(tensor.reach for tensor in tensors)) >= 2**30
    depthwise, zero = plan.kernel == "depthwise", problem.source_zero
    return {
        **{name.upper(): getattr(plan, name) for name in PLAN_CONSTANTS},
        **{
            f"{name.upper()}_{letter}": getattr(axis, name)
            for letter, axis in zip("DHW", problem.axes, strict=True)
            for name in AXIS_CONSTANTS
        },
        **{f"UNIT_{unit.upper()}": plan.unit == unit for unit in ("dot", "wgmma")},
        **{
            f"PADDING_{m.upper()}": problem.padding_mode == m for m in ("zeros", "edge", "wrap", "reflect", "symmetric")
        },
        "CAPABILITY": target.capability,
        "OVERLAP": target.overlaps,
        "INDEX": "int64" if wide else "int",
        "UINDEX": "ulong" if wide else "uint",
        "KERNEL_DEPTHWISE": depthwise,
        "PACK_THREADS": PACK_THREADS,
        "BATCH": problem.batch,
        "PARTS": problem.parts,
        "TILE_H": plan.tile[0],
        "TILE_W": plan.tile[1],
        "SKIP_STEPS": plan.skips_steps,
        "WEIGHT_BYTES": plan.slots * plan.terms,
        "MULTIPLIER": problem.oc if depthwise else 1,
        **dict(zip(("STRIP", "STRIP_LEAD", "STRIP_LINE", "STRIP_SLAB"), plan.strip, strict=True)),
        "X_AT(p, c)": at(x),
        "X_TYPE": c_type(x.dtype),
        "X_SIGN": '"s"' if x.dtype.kind == "i" else '"u"',
        "X_CHANNELS": problem.groups * problem.ic,
        "W_AT(p, group, oc, ic)": offset(w, "group", "oc", "p.d", "p.h", "p.w", "ic"),
        "W_TYPE": c_type(w.dtype),
        "W_IC": problem.ic,
        "W_OC": problem.oc,
        "Y_AT(p, c)": at(y),
        "Y_TYPE": c_type(y.dtype),
        "Y_SIGN": '"s"' if y.dtype.kind == "i" else '"u"',
        "Y_CHANNELS": round_up(problem.groups * problem.oc, y.block),
        "SOURCE_ZERO(c)": element("source_zero", zero),
        "WIDE_ZERO": problem.wide_zero,
        "WEIGHT_ZERO(c)": element("weight_zero", problem.weight_zero),
        # A scalar zero point multiplies the weights' sum at run time, so the packed weights serve any value.
        "COMPENSATED": zero is not None,
        "COMPENSATION_TERM(c)": "SOURCE_ZERO(c)" if isinstance(zero, Tensor) else 1,
        "COMPENSATION_FACTOR": 1 if isinstance(zero, Tensor) else "SOURCE_ZERO(0)",
    }


def wgmma(plan: Plan) -> str:
    """A macro for ``sums += x . w`` on 64 x BN x 32, since inline PTX has to name each register.

    `w` is a descriptor, and so is an `x` that is staged; any other is four registers.
    """
    count = plan.bn // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+r"((sums)[{i}])' for i in range(count))
    x, inputs = f"%{count + 1}", '"l"(x)'
    if not plan.staged:
        x = "{" + ", ".join(f"%{count + 1 + i}" for i in range(4)) + "}"
        inputs = ", ".join(f'"r"((x)[{i}])' for i in range(4))
    return (
        f'#define WGMMA(sums, x, w) asm volatile("wgmma.mma_async.sync.aligned.m64n{plan.bn}k32.s32." X_SIGN "8.s8 '
        f'{{{sums}}}, {x}, %{count}, 1;" : {outputs} : "l"(w), {inputs})'
    )


def arguments(plan: Plan) -> Iterator[str]:
    """The kernels' parameter list, and the struct that carries it to their functions."""
    values = plan.problem.values
    scalars = {name: c_type(value) for name, value in values.items() if not isinstance(value, Tensor)}
    names = ["x", "packed", "y", *values]
    yield "#define PARAMETERS " + ", ".join(
        f"{scalars[n]} {n}" if n in scalars else f"ARRAY_PARAMETER({n})" for n in names
    )
    yield "#define ARGUMENTS {" + ", ".join(n if n in scalars else f"ARRAY_START({n})" for n in names) + "}"
    yield "typedef struct {" + "".join(f" {scalars.get(n, 'GLOBAL uchar*')} {n};" for n in names) + " } Args;"


def source(plan: Plan) -> str:
    lines = [
        f"#define {name} {value if isinstance(value, str) else f'({int(value)})'}"
        for name, value in constants(plan).items()
    ]
    if plan.unit == "wgmma":
        lines.append(wgmma(plan))
    lines += [
        kernel_file("language"),
        *arguments(plan),
        kernel_file("problem"),
        '#line 1 "epilogue"',
        plan.problem.epilogue.text,
    ]
    return "\n".join(lines + [kernel_file(name) for name in ("store", *FILES[plan.kernel], "pack")])

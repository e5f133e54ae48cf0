"""From a function's arguments to a cached `GpuPrimitive`, and its call."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.epilogue import BIAS
from .._core.primitive import observers
from .._core.values import PostOp, Quant
from .arrays import HOST, to_host
from .engine import KINDS, Bounded, Engine, engine_module
from .primitive import GpuPrimitive, constants, look, operand_steps

MOST_PRIMITIVES = 256
primitives: Bounded[GpuPrimitive] = Bounded(MOST_PRIMITIVES)


def cache_clear() -> None:
    primitives.clear()
    constants.clear()


def devices() -> dict[str, str]:
    """The name of each device, or for a kind that has none, the reason."""
    found: dict[str, str] = {}
    for kind in KINDS:
        try:
            found |= {f"{kind}:{index}": name for index, name in enumerate(engine_module(kind).device_names())}
        except (ImportError, RuntimeError) as error:
            found[kind] = str(error)
    return found


def find_engine(device: Any, engines: dict[str, Engine]) -> Engine:
    """The engine of the arrays that are on a GPU, which `device` must then fit, or else the one that it names."""
    for engine in engines.values():
        fits = device is None or str(device) in (engine.name, engine.name.partition(":")[0])
        if fits and len(set(engines.values())) == 1:
            return engine
        places = ", ".join(f"{name} is on {other.name}" for name, other in engines.items())
        raise ValueError(f"the arrays must share one device and context, which device={device!r} must fit; {places}")
    if not (named := re.fullmatch(r"(cuda|opencl)(?::(\d+))?", str(device))):
        raise ValueError(f"device must be 'cuda[:i]' or 'opencl[:i]', or without a stream, 'cpu'; got {device!r}")
    module, index = engine_module(named[1]), int(named[2] or 0)
    if index >= (count := len(module.device_names())):
        raise ValueError(f"device {device!r} is not among the {count} {named[1]} devices; `dnnlx info` lists them")
    engine = module.engine(index)
    return engine


def prepare(
    make_desc: Callable[..., Any], arrays: list[Any], fields: tuple[Any, ...], post_ops: tuple[PostOp, ...], device: Any
) -> GpuPrimitive:
    steps = operand_steps(post_ops)
    names = ["x", "w", "out", "bias", *(f"post_ops[{step}]" for step in steps)]
    forms = {i: field[0].form(field, arrays[i], names[i]) for i, field in enumerate(fields) if field}
    engines = {names[i]: form.library.engine(form.place) for i, form in forms.items() if form.library is not HOST}
    # The descriptor sees no arrays, so the cache keeps none alive.
    descs = {i: form.desc.stored_as() for i, form in forms.items()}
    places = {step: place for place, step in enumerate([BIAS, *steps], names.index("bias"))}
    described = with_operands(post_ops, {step: descs[places[step]] for step in steps})
    x, w, out, bias = map(descs.get, range(4))
    desc = make_desc(x, w, bias=bias, out=out, post_ops=described)
    return GpuPrimitive(desc, find_engine(device, engines), forms, places)


def with_operands(post_ops: tuple[PostOp, ...], operands: dict[int, Any]) -> tuple[PostOp, ...]:
    return tuple(
        PostOp(op.name, (operands[step], *op.values[1:]), True) if step in operands else op
        for step, op in enumerate(post_ops)
    )


def call(
    key: bytes,
    descriptor: type,
    options: dict[str, Any],
    arrays: list[Any],
    post_ops: tuple[PostOp, ...],
    quant: Quant | None,
    device: Any,
    stream: Any,
) -> Any:
    """`arrays` is [x, w, out, bias]. `key` tells apart descriptors, options and the forms of post-ops and `quant`."""
    fields, pointers = look(arrays, post_ops)
    full_key = key, device if device is None else str(device), fields
    if (primitive := primitives.get(full_key)) is None:
        make_desc = partial(descriptor, quant=quant, **options)
        primitive = primitives.add(full_key, prepare(make_desc, arrays, fields, post_ops, device))
    stream = primitive.stream(stream, arrays)
    return (partial(observed, primitive) if observers else primitive.run)(arrays, pointers, post_ops, quant, stream)


def observed(
    primitive: GpuPrimitive,
    arrays: list[Any],
    pointers: list[Any],
    post_ops: tuple[PostOp, ...],
    quant: Quant | None,
    stream: Any,
) -> Any:
    """A call under the eyes of DNNLX_VERBOSE and verify(), which see copies in main memory."""
    results = []

    def fetched(array: Any) -> np.ndarray | None:
        with primitive.engine:
            primitive.engine.synchronize(stream)
        return None if array is None else to_host(array)

    def run_and_fetch() -> Any:
        results.append(primitive.run(arrays, pointers, post_ops, quant, stream))
        return fetched(results[0])

    x, w, out, bias, *operands = map(fetched, arrays)
    on_host = with_operands(post_ops, dict(zip(operand_steps(post_ops), operands, strict=True)))
    proceed = run_and_fetch
    for observer in observers:
        proceed = partial(observer, primitive, (x, w), bias, on_host, quant, out, proceed)
    proceed()
    return results[0]

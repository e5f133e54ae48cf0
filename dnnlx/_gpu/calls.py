"""What only some calls do: the first of its kind describes itself, and any may be observed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.epilogue import BIAS
from .._core.primitive import observers
from .._core.values import PostOp, Quant
from .arrays import HOST, Form, library_of, to_host
from .engine import Engine, find_engine


def with_operands(post_ops: tuple[PostOp, ...], steps: list[int], operands: list[Any]) -> tuple[PostOp, ...]:
    new = {
        i: PostOp(post_ops[i].name, (x, *post_ops[i].values[1:]), True) for i, x in zip(steps, operands, strict=True)
    }
    return tuple(new.get(step, op) for step, op in enumerate(post_ops))


def prepare(
    make_desc: Callable[..., Any],
    arrays: list[Any],
    post_ops: tuple[PostOp, ...],
    steps: list[int],
    device: Any,
) -> tuple[Any, Engine, dict[int, Form], dict[int, int]]:
    """The arguments of a `GpuPrimitive`. The last of `arrays` are the operands of the post-ops at `steps`."""
    names = ["x", "w", "out", "bias", *(f"post_ops[{step}]" for step in steps)]
    forms = {i: library_of(array).form(array, names[i]) for i, array in enumerate(arrays) if array is not None}
    engines = {names[i]: form.library.engine(form.place) for i, form in forms.items() if form.library is not HOST}
    # The descriptor sees no arrays, so the cache keeps none alive.
    x, w, out, bias, *operands = (forms[i].desc.stored_as() if i in forms else None for i in range(len(names)))
    desc = make_desc(x, w, bias=bias, out=out, post_ops=with_operands(post_ops, steps, operands))
    places = {step: place for place, step in enumerate([BIAS, *steps], names.index("bias"))}
    return desc, find_engine(device, engines), forms, places


def observed(
    primitive: Any,
    run: Callable[[], Any],
    arrays: list[Any],
    post_ops: tuple[PostOp, ...],
    steps: list[int],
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
        results.append(run())
        return fetched(results[0])

    x, w, out, bias, *operands = map(fetched, arrays)
    proceed = run_and_fetch
    for observer in observers:
        proceed = partial(
            observer, primitive, (x, w), bias, with_operands(post_ops, steps, operands), quant, out, proceed
        )
    proceed()
    return results[0]

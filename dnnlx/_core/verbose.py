"""DNNLX_VERBOSE=1: a line on standard error for each call."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from .primitive import Primitive, observers


def report(primitive: Primitive, *call: Any) -> Any:
    proceed: Callable[[], Any] = call[-1]
    start = time.perf_counter()
    result = proceed()
    elapsed = time.perf_counter() - start
    desc, values = primitive.desc, {"post_ops": call[2], "quant": call[3]}
    # A cached descriptor has let go of these.
    more = "".join(f" {name}={value!r}" for name, value in values.items() if value and not getattr(desc, name))
    print(f"dnnlx: {primitive!r}{more} {primitive.impl} {elapsed * 1e6:.1f} us", file=sys.stderr)
    return result


def enable_from_environment() -> None:
    if os.environ.get("DNNLX_VERBOSE", "0") not in ("", "0"):
        observers.append(report)

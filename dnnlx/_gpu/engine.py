"""The interface behind which CUDA and OpenCL are alike."""

import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .plan import Plan, Target

#: Where an array starts: an address under CUDA, a (buffer, offset) pair under OpenCL.
Pointer = Any
KINDS = ("cuda", "opencl")
T = TypeVar("T")


def moved(pointer: Pointer, distance: int) -> Pointer:
    return (pointer[0], pointer[1] + distance) if isinstance(pointer, tuple) else pointer + distance


class Bounded(OrderedDict[Hashable, T]):
    """A cache that drops its oldest entries."""

    def __init__(self, most: int) -> None:
        self.most = most

    def add(self, key: Hashable, value: T) -> T:
        self[key] = value
        if len(self) > self.most:
            self.popitem(last=False)
        return value


class Memory:
    """Device memory that lasts as long as this object."""

    def __init__(self, pointer: Pointer) -> None:
        self.pointer = pointer


class Call(Protocol):
    """What a launch needs to know beside its arguments."""

    stream: Any
    arrays: list[Any]  # the caller's that are on the device; under OpenCL they carry events
    out: Any  # the one among them that is written, or None
    cached: list[object]  # what the kernel uses from caches, which a CUDA graph would outlive

    def events(self, issued: dict[int, Any]) -> list[Any]: ...


#: Enqueues a kernel, with scalars and the parts of pointers as its arguments.
Launcher = Callable[[Call, list[Any]], None]


class Kernels(NamedTuple):
    pack: Launcher
    convolve: Launcher


class Engine(ABC):
    """One device. Its methods are called inside `with engine:`."""

    name: str
    target: Target
    default_stream: Any

    def __enter__(self) -> None:  # noqa: B027
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    def stream(self, given: Any) -> Any:
        """A user's `stream` argument as the other methods take it."""

    @abstractmethod
    def build(self, plan: Plan) -> Kernels:
        """Compiles a plan, or finds it in the cache on disk."""

    @abstractmethod
    def allocate(self, size: int, stream: Any = None) -> Memory:
        """Memory for any stream, or more cheaply for work on `stream` alone."""

    def scalar(self, value: float) -> Any:
        """An int32 or a float32, as a launcher takes it."""
        return value

    @abstractmethod
    def copy(
        self, to: Pointer | np.ndarray, source: Pointer | np.ndarray, size: int, stream: Any, after: Sequence[Any] = ()
    ) -> None:
        """Copies bytes in stream order, and `after` those arrays' events. With a host array, it waits for the copy."""

    @abstractmethod
    def synchronize(self, stream: Any) -> None:
        """Waits for the work on a stream."""


@cache
def engine_module(kind: str) -> ModuleType:
    """The module of "cuda" or "opencl", which has `engine(index)` and `device_names()`."""
    try:
        return import_module(f".{kind}", __package__)
    except ImportError as error:
        raise ImportError(f"{kind} devices need an extra: pip install 'dnnlx[{kind}]' ({error})") from error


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

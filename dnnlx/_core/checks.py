"""Checks of keyword arguments that several families take."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

Padding = tuple[tuple[int, int], ...]


def integer(value: Any, name: str, least: int = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= number < 2**31:
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, got {number}")
    return number


def real(value: Any, name: str) -> float:
    """A Python number, or a scalar or 0-d array of any real type."""
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, (int, float, Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} must be within float64's range, got a larger {type(value).__name__}") from None


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_sequence(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, (str, bytes))) or getattr(value, "ndim", 0) > 0


def per_axis(value: Any, axes: int, name: str, least: int = 1) -> tuple[int, ...]:
    """One integer for each spatial axis, from one for all or one each."""
    if not is_sequence(value):
        return (integer(value, name, least),) * axes
    if len(value) != axes:
        raise ValueError(f"{name} must be one integer, or one for each of the {axes} spatial axes; got {value!r}")
    return tuple(integer(item, name, least) for item in value)


def choice(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return str(value)


def padding_pairs(padding: Any, size: Sequence[int], window: Sequence[int], stride: Sequence[int]) -> Padding:
    """(before, after) for each axis. `window` is the extent of the kernel, dilation included."""
    if isinstance(padding, str):
        same = choice(padding, "padding", ("valid", "same")) == "same"
        totals = (max((-(-i // s) - 1) * s + k - i, 0) * same for i, k, s in zip(size, window, stride, strict=True))
        return tuple((total // 2, total - total // 2) for total in totals)
    items = list(padding) if is_sequence(padding) else [padding] * len(size)
    if len(items) != len(size) or any(is_sequence(item) and len(item) != 2 for item in items):
        raise ValueError(
            f"padding must be an integer, 'valid', 'same', or an integer or (before, after) pair for each of the "
            f"{len(size)} spatial axes; got {padding!r}"
        )
    pairs = (per_axis(item, 2, "padding", 0) for item in items)
    return tuple((before, after) for before, after in pairs)


def shape(value: Any, name: str) -> tuple[int, ...]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of integers, got {value!r}")
    return tuple(integer(extent, name, 0) for extent in value)

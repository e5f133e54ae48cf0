from collections.abc import Sequence
from typing import NamedTuple, TypeAlias
OPS: tuple[str, ...]
Term: TypeAlias = Value | float

class Value:
    op: str
    args: tuple[Value, ...]
    value: float
    integer: bool

    def __init__(self, op: str, args: tuple['Value', ...]=(), value: float=0, integer: bool=False) -> None:
        ...

    def __add__(self, other: Term) -> 'Value':
        ...

    def __sub__(self, other: Term) -> 'Value':
        ...

    def __rsub__(self, other: Term) -> 'Value':
        ...

    def __mul__(self, other: Term) -> 'Value':
        ...

    def __truediv__(self, other: Term) -> 'Value':
        ...

    def __rtruediv__(self, other: Term) -> 'Value':
        ...

    def __neg__(self) -> 'Value':
        ...

    def __abs__(self) -> 'Value':
        ...

    def __lshift__(self, bits: int) -> 'Value':
        ...

    def __rshift__(self, bits: int) -> 'Value':
        ...
    __radd__ = __add__
    __rmul__ = __mul__

def read(number: int, integer: bool=False) -> Value:
    ...

def to_float(term: Term) -> Value:
    ...

def fma(a: Term, b: Term, c: Term) -> Value:
    ...

def minimum(a: Term, b: Term) -> Value:
    ...

def maximum(a: Term, b: Term) -> Value:
    ...

def sqrt(a: Term) -> Value:
    ...

def rough_rsqrt(a: Term) -> Value:
    ...

def rint(a: Term) -> Value:
    ...

def pow2(a: Term) -> Value:
    ...

def exponent(a: Term) -> Value:
    ...

def if_less(a: Term, b: Term, then: Term, otherwise: Term) -> Value:
    ...

def if_equal(a: Term, b: Term, then: Term, otherwise: Term) -> Value:
    ...

def schedule(outputs: Sequence[Value], *first: Value) -> list[Value]:
    ...

class Instruction(NamedTuple):
    op: int
    integer: bool
    value: float
    to: int
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0

class Program(NamedTuple):
    code: tuple[Instruction, ...]
    slots: int

def lower(outputs: Sequence[Value], *first: Value) -> Program:
    ...

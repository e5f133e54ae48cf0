"""Lane-wise programs: the one form in which epilogues and transforms reach every back end.

A `Value` is a node of an expression graph, built with Python's operators and the functions here. `lower` turns the
graph into straight-line code over a few slots. A back end implements only these primitives:

    input, constant, output    `value` is the input's number, the constant, or the output's number
    add, sub, mul, min, max    on floats, or on int32 (wrapping); min and max give b if either is NaN
    div, fma, abs, sqrt        fma is a * b + c, rounded once
    rough_rsqrt                1 / sqrt(a) to 11 bits or more, for a positive normal float32; not on GPUs
    round                      to the nearest integer, ties to even
    pow2                       2 ** a, for an integer a within the exponents of normal numbers; on CPUs, one
                               beyond them gives 0 or Inf
    exponent                   floor(log2(a)), for a positive normal a
    if_less, if_equal          c if a < b (or a == b) else d; NaN compares false
    to_float                   from int32
    shift_left, shift_right    of int32, by `value` bits; shift_right keeps the sign
"""

cimport cython
from libc.string cimport memset
from libcpp.string cimport string
from libcpp.vector cimport vector

from .native cimport Instruction, Op

from collections.abc import Sequence
from operator import attrgetter
from typing import Union

# In the order of Op in program.hpp.
OPS = (
    *("input", "constant", "output", "add", "sub", "mul", "div", "fma", "min", "max", "abs", "sqrt", "round", "pow2"),
    *("exponent", "if_less", "if_equal", "to_float", "shift_left", "shift_right", "rough_rsqrt"),
)
cdef dict _OP_NUMBERS = {op: number for number, op in enumerate(OPS)}
cdef int MOST_SLOTS = 32

Term = Union["Value", float]
cdef long long made = 0


@cython.final
cdef class Value:
    """The result of one primitive. Arithmetic stays in int32 while all its terms are int32 or Python ints."""

    cdef readonly str op
    cdef readonly tuple args
    cdef readonly object value
    cdef readonly bint integer
    cdef readonly long long serial

    def __cinit__(self, str op, tuple args=(), value=0, bint integer=False):
        global made
        made += 1
        self.op, self.args, self.value, self.integer, self.serial = op, args, value, integer, made

    def __add__(self, other: Term) -> "Value":
        return _arithmetic("add", self, other)

    def __sub__(self, other: Term) -> "Value":
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Term) -> "Value":
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Term) -> "Value":
        return _arithmetic("mul", self, other)

    def __truediv__(self, other: Term) -> "Value":
        return _on_floats("div", self, other)

    def __rtruediv__(self, other: Term) -> "Value":
        return _on_floats("div", other, self)

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return _on_floats("abs", self)

    def __lshift__(self, bits: int) -> "Value":
        return Value("shift_left", (self,), bits, True)

    def __rshift__(self, bits: int) -> "Value":
        return Value("shift_right", (self,), bits, True)

    def __radd__(self, other: Term) -> "Value":
        return self + other

    def __rmul__(self, other: Term) -> "Value":
        return self * other


def read(number: int, integer: bool = False) -> Value:
    return Value("input", (), number, integer)


cpdef Value to_float(term):
    if not isinstance(term, Value):
        return Value.__new__(Value, "constant", (), term)
    return Value("to_float", (term,)) if (<Value>term).integer else term


def _on_floats(op: str, *terms: Term) -> Value:
    return Value.__new__(Value, op, tuple([to_float(term) for term in terms]))


cdef inline bint _is_integer(term) except -1:
    return (<Value>term).integer if type(term) is Value else isinstance(term, int)


cdef Value _arithmetic(str op, a, b):
    if not (_is_integer(a) and _is_integer(b)):
        return Value.__new__(Value, op, (to_float(a), to_float(b)))
    return Value(op, tuple([t if type(t) is Value else Value("constant", (), t, True) for t in (a, b)]), 0, True)


def fma(a: Term, b: Term, c: Term) -> Value:
    return Value.__new__(Value, "fma", (to_float(a), to_float(b), to_float(c)))


def minimum(a: Term, b: Term) -> Value:
    return _arithmetic("min", a, b)


def maximum(a: Term, b: Term) -> Value:
    return _arithmetic("max", a, b)


def sqrt(a: Term) -> Value:
    return _on_floats("sqrt", a)


def rough_rsqrt(a: Term) -> Value:
    return _on_floats("rough_rsqrt", a)


def rint(a: Term) -> Value:
    return _on_floats("round", a)


def pow2(a: Term) -> Value:
    return _on_floats("pow2", a)


def exponent(a: Term) -> Value:
    return _on_floats("exponent", a)


def if_less(a: Term, b: Term, then: Term, otherwise: Term) -> Value:
    return _on_floats("if_less", a, b, then, otherwise)


def if_equal(a: Term, b: Term, then: Term, otherwise: Term) -> Value:
    return _on_floats("if_equal", a, b, then, otherwise)


def schedule(outputs: Sequence[Value], *first: Value) -> list[Value]:
    """The values that `outputs` need, in the order of their making, each followed by its "output" if it has one.

    Inputs and constants come just before their first use, except `first`, which open the list.
    """
    cdef Value value, v
    cdef set needed = set()
    cdef list stack = list(outputs), order = list(first)
    cdef dict stores = {}
    while stack:
        if (value := stack.pop()) not in needed:
            needed.add(value)
            stack += value.args
    for number, value in enumerate(outputs):
        stores.setdefault(value, []).append(Value("output", (value,), number, value.integer))
    for value in sorted([v for v in needed if v.args or v in stores], key=attrgetter("serial")):
        order.extend(value.args)
        order.append(value)
        order.extend(stores.get(value, ()))
    return list(dict.fromkeys(order))


@cython.final
cdef class Program:
    """`code` holds the bytes of `length` instructions, as program.hpp lays them out."""

    cdef readonly bytes code
    cdef readonly int length, slots

    def reads(self, double number):
        """Whether it has an input of this number."""
        cdef const Instruction* code = <const Instruction*><const char*>self.code
        return any([OPS[<int>code[i].op] == "input" and code[i].value == number for i in range(self.length)])

    def __hash__(self):
        return hash(self.code)

    def __eq__(self, other):
        return type(other) is Program and self.code == (<Program>other).code

    def __repr__(self):
        return f"Program({self.code.hex()})"


def lower(outputs: Sequence[Value], *first: Value) -> Program:
    """Assigns slots, reusing each as soon as its value is dead. `first` get the slots from 0 on."""
    cdef Program program = Program.__new__(Program)
    cdef Value value, arg
    cdef vector[int] free
    cdef Instruction step
    cdef int* sources[4]
    cdef string code
    cdef int position
    cdef list order = schedule(outputs, *first)
    cdef dict slots = {}, last_use = {arg: value for value in order for arg in value.args}
    sources[:] = [&step.a, &step.b, &step.c, &step.d]
    for value in order:
        memset(&step, 0, sizeof(step))  # its padding too, since programs are compared as bytes
        step.op, step.integer, step.value = <Op><int>_OP_NUMBERS[value.op], value.integer, value.value
        for position, arg in enumerate(value.args):
            sources[position][0] = slots[arg]
            if last_use[arg] is value and arg not in value.args[:position]:
                free.push_back(sources[position][0])
        if value.op != "output":
            if free.empty():
                free.push_back(program.slots)
                program.slots += 1
            slots[value] = step.to = free.back()
            free.pop_back()
        if program.slots > MOST_SLOTS:
            raise ValueError(f"a program needs more than the {MOST_SLOTS} slots that kernels have")
        code.append(<char*>&step, sizeof(step))
    program.code, program.length = code, len(order)
    return program

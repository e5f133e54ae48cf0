"""What all descriptors and primitives do alike."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t
from libcpp.string cimport string

from functools import partial

import numpy as np

from .arrays cimport TensorDesc, Weights, array_in, as_array, as_writable, data_of, has_form, overlap, take_form
from .values cimport PostOp, Quant, as_post_ops, key_values

from . import cpu, kernels
from . import epilogue as constants
from .dtypes import F32, F64
from .epilogue import Reach

cnp.import_array()

cdef int DRIVER_OPERANDS = constants.DRIVER_OPERANDS, BIAS = constants.BIAS, QUANT = constants.QUANT

# Each is called as observer(primitive, inputs, bias, post_ops, quant, out, proceed) and returns proceed()'s result.
cdef list observing = []
observers = observing


def rebuild(cls, arguments):
    return cls(**arguments)


cdef class Descriptor:
    """A checked, immutable, hashable problem."""

    def _begin(self, post_ops=(), quant=None):
        """Checks and keeps the values that a primitive uses when its call gives none."""
        if self.post_ops is not None:
            raise TypeError("a descriptor cannot be changed")
        key_values(self.values_key, as_post_ops(post_ops), quant)
        self.post_ops, self.quant = as_post_ops(post_ops), quant

    def _end(self, epilogue, /, **arguments):
        """`arguments` would make this descriptor again: tensors as TensorDesc, options in one spelling."""
        self.epilogue, self.arguments = epilogue, arguments

    @property
    def dst_shape(self):
        return self.epilogue.dst.shape

    @property
    def dst_dtype(self):
        return self.epilogue.dst.dtype

    def _all_arguments(self):
        values = {"post_ops": self.post_ops, "quant": self.quant}
        return self.arguments | {name: value for name, value in values.items() if value}

    def __setattr__(self, name, value):
        raise AttributeError("a descriptor cannot be changed")

    def __delattr__(self, name):
        raise AttributeError("a descriptor cannot be changed")

    def __reduce__(self):
        return rebuild, (type(self), self._all_arguments())

    def __eq__(self, other):
        return type(other) is type(self) and self._all_arguments() == other._all_arguments()

    def __hash__(self):
        return hash(tuple(self._all_arguments().items()))

    def __repr__(self):
        given = [f"{name}={value!r}" for name, value in self._all_arguments().items() if value is not None]
        return f"{type(self).__name__}({', '.join(given)})"


@cython.final
cdef class OperandBinder:
    """Finds one operand of the epilogue in a call's arguments, and gives its address."""

    cdef int step, index
    cdef bint is_number, is_previous, is_double, is_float, broadcasts
    cdef str name
    cdef TensorDesc form

    def __init__(self, slot, TensorDesc dst, TensorDesc bias):
        self.name, self.step, self.index = slot.name, slot.step, slot.position
        self.is_number, self.is_previous = slot.shape is None, slot.reach == Reach.PREVIOUS
        self.is_double, self.is_float = slot.dtype == F64, slot.dtype == F32
        if self.step == BIAS:
            self.form = bias.stored_as(slot.dtype)
        elif slot.reach == Reach.FULL:
            self.form = TensorDesc(dst.shape, slot.dtype, dst.order, dst.strides)
            self.broadcasts = slot.shape != dst.shape
        elif not self.is_number:
            self.form = TensorDesc(slot.shape, slot.dtype)

    cdef const void* address(self, object value, Scalar* scalar, list keep) except NULL:
        cdef cnp.ndarray array
        if self.is_number:
            if self.is_double:
                scalar.f64 = value
            elif self.is_float:
                scalar.f32 = value
            else:
                scalar.s32 = <int32_t><double>value
            return scalar
        array = self.form.conform(value, self.name) if self.step == BIAS else as_array(value, self.name)
        if self.step != BIAS and (self.broadcasts or not self.form.fits(array) or not self.form.describes(array)):
            copy = self.form.empty()
            with np.errstate(all="ignore"):
                np.copyto(copy, array, casting="unsafe")
            array = copy
        keep.append(array)
        return data_of(array)


cdef class Primitive:
    """A plan and its kernels. Any number of threads may call one at once.

    A family's class defines `_prepare(desc)`, which calls `_expect`, and `compute`. With `reads_as_they_are` and
    `compute_again` too, a call whose arrays have the forms of the last one's skips the checks that those passed.
    """

    descriptor = Descriptor

    def __init__(self, desc):
        if not isinstance(desc, self.descriptor):
            kinds = self.descriptor if isinstance(self.descriptor, tuple) else (self.descriptor,)
            names = " or ".join([kind.__name__ for kind in kinds])
            raise TypeError(f"{type(self).__name__} is built from a {names}, got {desc!r}")
        if self.desc is not None:
            raise TypeError("a primitive cannot be changed")
        self.desc, self.kernels, self.isa = desc, set(), cpu.machine().isa
        with kernels.recording(self.kernels):
            self._prepare(desc)
        if self.kernels and not any([kernel.code_bytes for kernel in self.kernels]):
            self.isa = "portable"

    def _expect(self, dict inputs, epilogue, TensorDesc dst):
        """`inputs` maps names to the forms that `compute` reads; `dst` is the form that it writes."""
        self.names, self.inputs = tuple(inputs), tuple(inputs.values())
        self.result, self.needs_out, self.has_bias = epilogue.dst, epilogue.needs_out, epilogue.bias is not None
        same = all([n == 1 or a == b for n, a, b in zip(dst.shape, dst.strides, self.result.strides)])
        self.dst = self.result if same and dst.dtype == self.result.dtype else dst
        self.operands = tuple([OperandBinder(slot, dst, epilogue.bias) for slot in epilogue.slots])
        self.only_bias = [slot.step for slot in epilogue.slots] == [BIAS] * self.has_bias

    @property
    def impl(self):
        """The algorithm and instruction set, such as "winograd_f4:avx2"."""
        return f"{self.algorithm}:{self.isa}"

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        """Fills `dst`, which is not empty. `arrays` starts with the inputs in their forms, or as `Weights`."""
        raise NotImplementedError

    cdef int bind(self, Binding* binding, list keep, object bias, tuple post_ops, Quant quant) except -1:
        cdef OperandBinder operand
        cdef int number
        if (bias is not None) != self.has_bias:
            raise ValueError(f"bias must be {'given' if self.has_bias else 'None'}, as it was in the descriptor")
        for number in range(DRIVER_OPERANDS, DRIVER_OPERANDS + len(self.operands)):
            operand = <OperandBinder>self.operands[number - DRIVER_OPERANDS]
            if operand.is_previous:
                binding.operands[number] = binding.dst
            else:
                if operand.step == BIAS:
                    value = bias
                elif operand.step == QUANT:
                    value = (quant.values if operand.is_double else quant.singles)[operand.index]
                else:
                    value = (<PostOp>post_ops[operand.step]).values[operand.index]
                binding.operands[number] = operand.address(value, &binding.scalars[number], keep)
        return 0

    cdef Py_ssize_t gather(self, tuple inputs, list arrays) except -1:
        """Appends the inputs in their forms. Returns how many of them, from the first, `out` must not even be."""
        cdef Py_ssize_t i
        cdef TensorDesc form
        for i in range(len(inputs)):
            value, name, form = inputs[i], <str>self.names[i], <TensorDesc>self.inputs[i]
            if type(value) is Weights and name == "w":
                form.check((<Weights>value).array, name)
                arrays.append(value)
            else:
                arrays.append(form.conform(value, name))
        return len(inputs)

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        """One call, unobserved, with values whose forms are known to be the descriptor's."""
        cdef Binding binding
        cdef cnp.ndarray target = None, dst
        cdef list arrays = []
        cdef Py_ssize_t gathered = self.gather(inputs, arrays)
        if out is not None:
            target = as_writable(out, "out")
            self.result.check(target, "out")
        elif self.needs_out:
            raise ValueError("out must be given: post.sum and row_mask keep what it holds")
        dst = target if target is not None and self.dst.describes(target) else self.stand_in(target, arrays[0])
        binding.dst = data_of(dst)
        self.bind(&binding, arrays, bias, post_ops, quant)
        if dst is target and is_read(target, arrays, gathered):
            dst = self.stand_in(target, arrays[0])
            binding.dst = data_of(dst)
            self.bind(&binding, arrays, bias, post_ops, quant)
        if self.dst.size:
            self.compute(arrays, quant, dst, &binding)
        if target is None and self.dst is self.result:
            return dst
        if dst is not target:
            target = self.result.empty() if target is None else target
            np.copyto(target, dst, casting="unsafe")
        return target if out is None else out

    cdef cnp.ndarray stand_in(self, cnp.ndarray target, object src):
        cdef cnp.ndarray dst = self.dst.result_of(src)
        if self.needs_out:
            np.copyto(dst, target, casting="unsafe")
        return dst

    cdef bint reads_as_they_are(self, object src, object w) except -1:
        """Whether `compute_again` can take an ndarray and an ndarray or `Weights` that a call has just checked."""
        return False

    cdef bint compute_again(self, object src, object w, Binding* binding) except -1:
        """As `compute`, with no other inputs and no `Quant`. May return false instead, having stored nothing."""
        return False

    cdef int prepare_repeat(self, object src, object w, object bias, object out) except -1:
        """After a call that succeeded. No Python code may run meanwhile, or another thread could mix in its forms."""
        cdef OperandBinder operand
        self.repeatable = (
            self.dst.size and type(src) is cnp.ndarray and array_in(w) != NULL and self.reads_as_they_are(src, w)
            and (self.dst is self.result if out is None else type(out) is cnp.ndarray and self.dst.describes(out))
            and take_form(&self.forms[0], src) and take_form(&self.forms[1], w) and take_form(&self.forms[2], bias)
            and take_form(&self.forms[3], out)
        )
        if self.repeatable and self.only_bias and self.has_bias:
            operand = <OperandBinder>self.operands[0]
            self.repeatable = type(bias) is cnp.ndarray and not operand.is_number and operand.form.describes(bias)
        return 0

    cdef object repeat(self, object src, object w, object bias, tuple post_ops, object out):
        """`execute` for a call like the last one. Returns None, having done nothing, for any other."""
        cdef Binding binding
        cdef const Form* forms = self.forms
        if not (
            self.repeatable and has_form(src, forms) and has_form(w, forms + 1) and has_form(bias, forms + 2)
            and has_form(out, forms + 3) and not observing
        ):
            return None
        if out is not None and (
            not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out) or meets(src, forms, out, forms + 3)
            or meets(w, forms + 1, out, forms + 3) or meets(bias, forms + 2, out, forms + 3)
        ):
            return None
        dst = self.dst.result_of(src) if out is None else out
        binding.dst = data_of(dst)
        if not self.only_bias:
            keep = []
            self.bind(&binding, keep, bias, post_ops, None)
            if is_read(<cnp.ndarray>dst, keep, 0):
                return None
        elif self.has_bias:
            binding.operands[DRIVER_OPERANDS] = data_of(bias)
        return dst if self.compute_again(src, w, &binding) else None

    cdef object run(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        """`repeat` or `execute`, under the eyes of DNNLX_VERBOSE and verify()."""
        cdef bint plain = quant is None and len(inputs) >= 2
        cdef Py_ssize_t i
        for i in range(2, len(inputs)):
            plain &= inputs[i] is None
        if plain and (result := self.repeat(inputs[0], inputs[1], bias, post_ops, out)) is not None:
            return result
        if not observing:
            result = self.execute(inputs, bias, post_ops, quant, out)
            if plain:
                self.prepare_repeat(inputs[0], inputs[1], bias, out)
            return result
        proceed = partial(self.execute, inputs, bias, post_ops, quant, out)
        for observer in observing:
            proceed = partial(observer, self, inputs, bias, post_ops, quant, out, proceed)
        return proceed()

    cdef int check_built(self) except -1:
        if self.operands is None:
            raise TypeError(f"this {type(self).__name__} was never built from a descriptor")
        return 0

    cdef object call(self, tuple inputs, object bias, object post_ops, object quant, object out):
        """A user's call of the primitive. `post_ops` and `quant` replace the descriptor's values, not their forms."""
        cdef string key
        self.check_built()
        if post_ops is None and quant is None:
            return self.run(inputs, bias, self.desc.post_ops, self.desc.quant, out)
        post_ops = self.desc.post_ops if post_ops is None else as_post_ops(post_ops)
        quant = self.desc.quant if quant is None else quant
        key_values(key, post_ops, quant)
        if key != self.desc.values_key:
            raise ValueError(
                f"post_ops and quant must have the kinds, shapes and types of the descriptor's, "
                f"{list(self.desc.post_ops)} and {self.desc.quant}; got {list(post_ops)} and {quant}"
            )
        return self.run(inputs, bias, post_ops, quant, out)

    def __reduce__(self):
        return type(self), (self.desc,)

    def __repr__(self):
        return f"{type(self).__name__}({self.desc!r})"


cdef inline bint meets(object a, const Form* a_form, object b, const Form* b_form) noexcept:
    """`overlap`, where the forms are known."""
    return type(a) is cnp.ndarray and (
        data_of(a) + a_form.low < data_of(b) + b_form.high and data_of(b) + b_form.low < data_of(a) + a_form.high
    )


cdef bint is_read(cnp.ndarray out, list arrays, Py_ssize_t inputs) noexcept:
    """Whether writing `out` could spoil an array. An operand that is `out` itself is read just before each store."""
    cdef Py_ssize_t i
    cdef cnp.ndarray array
    for i in range(len(arrays)):
        if type(arrays[i]) is cnp.ndarray:
            array = <cnp.ndarray>arrays[i]
            if overlap(out, array) and not (
                i >= inputs and data_of(array) == data_of(out) and cnp.PyArray_SIZE(array) == cnp.PyArray_SIZE(out)
                and cnp.PyArray_ITEMSIZE(array) == cnp.PyArray_ITEMSIZE(out)
            ):
                return True
    return False

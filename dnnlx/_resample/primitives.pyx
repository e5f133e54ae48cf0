"""Resampling's primitives and functions."""

from libcpp.string cimport string

from .._core.arrays cimport as_array
from .._core.cache cimport cached, remember
from .._core.keys cimport key_array, key_option
from .._core.primitive cimport Primitive
from .._core.values cimport as_post_ops, key_values
from .driver cimport Resampler

from .desc import GradientDesc, ResampleDesc


cdef class Resample(Resampler):
    """`resample`, planned once for a `ResampleDesc`."""

    def __call__(self, x, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"),), None, post_ops, quant, out)


cdef class ResampleBackward(Resampler):
    """`resample_backward`, planned once for the `ResampleDesc` of the forward call."""

    def __init__(self, desc):
        super().__init__(desc.gradient() if isinstance(desc, ResampleDesc) else desc)

    def __call__(self, dy, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(dy, "dy"),), None, post_ops, quant, out)


cdef int key_call(string& key, object src, tuple options, tuple post_ops, object quant, object out) except -1:
    key_array(key, src)
    key_option(key, options)
    key_values(key, post_ops, quant)
    return key_array(key, None if out is None else as_array(out, "out"))


def resample(
    x, size=None, *, scale=None, mode="linear", align_corners=False, antialias=False, layout=None, post_ops=(),
    quant=None, dtype=None, out=None,
):
    """Resizes the one to three spatial axes of `x` to `size`, or by `scale`.

    `mode` is "nearest", "linear" or "cubic". `antialias` widens the filter of an axis that shrinks, and
    `align_corners` maps the centres of the corner cells onto each other. The axes are (N, C, *spatial), or all
    spatial if `size` has an entry for each, or as `layout` names them.

    >>> import dnnlx
    >>> dnnlx.resample([0.0, 4.0], (4,))
    array([0., 1., 3., 4.])
    """
    cdef string key = b"resample:"
    x, post_ops = as_array(x, "x"), as_post_ops(post_ops)
    key_call(key, x, (size, scale, mode, align_corners, antialias, layout, dtype), post_ops, quant, out)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        primitive = remember(key, Resample(ResampleDesc(
            x, size, scale=scale, mode=mode, align_corners=align_corners, antialias=antialias, layout=layout,
            post_ops=post_ops, quant=quant, dtype=dtype, out=out,
        )))
    return primitive.run((x,), None, post_ops, quant, out)


def resample_backward(
    dy, size, *, mode="linear", align_corners=False, antialias=False, layout=None, post_ops=(), quant=None, dtype=None,
    out=None,
):
    """The gradient of `resample`'s input, whose spatial size is `size`, from the gradient `dy` of its result.

    >>> import dnnlx
    >>> dnnlx.resample_backward([4.0, 4.0, 0.0, 0.0], (2,))
    array([7., 1.])
    """
    cdef string key = b"resample_backward:"
    dy, post_ops = as_array(dy, "dy"), as_post_ops(post_ops)
    key_call(key, dy, (size, mode, align_corners, antialias, layout, dtype), post_ops, quant, out)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        primitive = remember(key, ResampleBackward(GradientDesc(
            dy, size, mode=mode, align_corners=align_corners, antialias=antialias, layout=layout, post_ops=post_ops,
            quant=quant, dtype=dtype, out=out,
        )))
    return primitive.run((dy,), None, post_ops, quant, out)

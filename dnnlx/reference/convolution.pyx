# cython: boundscheck=False, wraparound=False
"""Convolution and its gradients, one tap at a time. float64 holds the sums of 8-bit products exactly."""

from libc.stdint cimport int64_t

import math

import numpy as np

from .._conv.descriptors import ConvBackwardDataDesc, ConvDesc, ConvTransposeDesc
from .._conv.gradient.descriptor import ConvBackwardWeightsDesc
from .._conv.gradient.primitives import ConvBackwardWeights
from .._conv.primitives import Conv, ConvBackwardData
from .._core.layout import triple
from .frame import Sums, answer, largest, oracle, planes, widened


def meetings(g):
    """For each tap, in the order of w: the pixels of y, and those of x that they meet. Zero padding meets none."""
    cells = []
    for size, (before, after) in zip(g.x_size, g.padding):
        mode = {"constant_values": -1} if g.padding_mode == "zeros" else {"mode": g.padding_mode}
        cells.append(np.pad(np.arange(size), (before, max(after, 0)), **mode))
    for tap in np.ndindex(g.kernel):
        met = [cells[a][np.arange(g.y_size[a]) * g.stride[a] + k * g.dilation[a]] for a, k in enumerate(tap)]
        y_pixels = flat([np.flatnonzero(cell >= 0) for cell in met], g.y_size)
        yield y_pixels, flat([cell[cell >= 0] for cell in met], g.x_size)


def flat(indices, size):
    """The numbers of the pixels in the grid of these per-axis indices."""
    pixels = np.zeros(1, np.int64)
    for index, extent in zip(indices, size):
        pixels = np.add.outer(pixels * extent, index).reshape(-1)
    return pixels


cdef void add_products(
    double[:, :, :, ::1] dst, int64_t[::1] dst_pixels, double[:, :, :, ::1] src, int64_t[::1] src_pixels,
    double[:, :, ::1] w,
) noexcept:
    """dst[n, pixel, group, o] += src[n, the pixel that it meets, group, i] * w[group, i, o]"""
    cdef Py_ssize_t n, p, group, i, o
    for n in range(dst.shape[0]):
        for p in range(dst_pixels.shape[0]):
            for group in range(w.shape[0]):
                for i in range(w.shape[1]):
                    for o in range(w.shape[2]):
                        dst[n, dst_pixels[p], group, o] += src[n, src_pixels[p], group, i] * w[group, i, o]


cdef void add_outer_products(
    double[:, :, ::1] dw, double[:, :, :, ::1] dy, int64_t[::1] y_pixels, double[:, :, :, ::1] x, int64_t[::1] x_pixels
) noexcept:
    """dw[group, o, i] += dy[n, pixel, group, o] * x[n, the pixel that it meets, group, i]"""
    cdef Py_ssize_t n, p, group, i, o
    for n in range(x.shape[0]):
        for p in range(y_pixels.shape[0]):
            for group in range(dw.shape[0]):
                for o in range(dw.shape[1]):
                    for i in range(dw.shape[2]):
                        dw[group, o, i] += dy[n, y_pixels[p], group, o] * x[n, x_pixels[p], group, i]


def by_pixel(value, g, channels, size, zero_point=0):
    """An image, less its zero point, as (n, pixel, group, channel in group)."""
    image = np.moveaxis(planes(value, g.layout, channels), 1, -1) - np.reshape(zero_point, -1)
    return np.ascontiguousarray(image).reshape(g.n, math.prod(size), g.groups, channels // g.groups)


@oracle(Conv)
@oracle(ConvBackwardData)
def product_sums(call):
    g, backward = call.desc.geometry, call.desc.backward
    sides = (g.ic, g.x_size), (g.oc, g.y_size)
    src_side, (channels, size) = reversed(sides) if backward else sides
    src = by_pixel(call.inputs[0], g, *src_side, call.quant.src_zero_point)
    w = widened(call.inputs[1]).reshape(g.groups, g.oc // g.groups, g.ic // g.groups, math.prod(g.kernel))
    w = w.transpose((3, 0, 1, 2) if backward else (3, 0, 2, 1))  # tap, group, source's channel, result's channel
    zero_point = np.broadcast_to(np.reshape(call.quant.weight_zero_point, -1), channels)
    w = np.ascontiguousarray(w - zero_point.reshape(g.groups, 1, channels // g.groups))
    dst = np.zeros((g.n, math.prod(size), g.groups, channels // g.groups))
    for tap, (y_pixels, x_pixels) in enumerate(meetings(g)):
        add_products(dst, x_pixels if backward else y_pixels, src, y_pixels if backward else x_pixels, w[tap])
    values = np.moveaxis(dst.reshape(g.n, *triple(size), channels), -1, 1)
    return Sums(values, g.layout, magnitude=largest(src) * largest(w))


@oracle(ConvBackwardWeights)
def weight_sums(call):
    g, (x, dy) = call.desc.geometry, call.inputs
    x, dy = by_pixel(x, g, g.ic, g.x_size), by_pixel(dy, g, g.oc, g.y_size)
    dw = np.zeros((math.prod(g.kernel), g.groups, g.oc // g.groups, g.ic // g.groups))
    for tap, (y_pixels, x_pixels) in enumerate(meetings(g)):
        add_outer_products(dw[tap], dy, y_pixels, x, x_pixels)
    return [
        Sums(np.moveaxis(dw, 0, -1).reshape(g.w_shape), magnitude=largest(x) * largest(dy)),
        Sums(dy.sum(axis=(0, 1)).reshape(g.oc), epilogue=call.desc.bias_epilogue, magnitude=largest(dy)),
    ]


def conv(x, w, bias=None, *, out=None, **options):
    """As `dnnlx.conv`."""
    return answer(product_sums, ConvDesc(x, w, bias, out=out, **options), x, w, bias=bias, out=out)


def conv_backward_data(dy, w, x_shape, bias=None, *, out=None, **options):
    """As `dnnlx.conv_backward_data`."""
    desc = ConvBackwardDataDesc(dy, w, x_shape, bias, out=out, **options)
    return answer(product_sums, desc, dy, w, bias=bias, out=out)


def conv_transpose(x, w, bias=None, *, out=None, **options):
    """As `dnnlx.conv_transpose`."""
    return answer(product_sums, ConvTransposeDesc(x, w, bias, out=out, **options), x, w, bias=bias, out=out)


def conv_backward_weights(x, dy, w_shape, *, out=None, **options):
    """As `dnnlx.conv_backward_weights`."""
    return answer(weight_sums, ConvBackwardWeightsDesc(x, dy, w_shape, out=out, **options), x, dy, out=out)

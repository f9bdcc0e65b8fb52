"""Products with constant weights: dense layers, convolutions and weighted sums."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxfhe.lifting.steps import Step
from jaxfhe.ml import operations
from jaxfhe.ml.arrays import Axes, compact, constant_axes, is_constant, pooled
from jaxfhe.ml.requantization import SPARE_BITS, finely, narrowed, shifted
from jaxfhe.ml.tensors import LIMIT
from jaxfhe.ml.values import Affine, Quantity

_GEOMETRY = """window_strides padding lhs_dilation rhs_dilation dimension_numbers
    feature_group_count""".split()  # noqa: SIM905

# Few-bit weights are clipped at whichever of these shares of the largest gives the least error.
_CLIPS = np.linspace(1, 0.3, 15)

Bilinear = Callable[[Any, Any], Any]


def dense(step: Step, x: Quantity, weights: np.ndarray, is_left: bool) -> Affine:
    """A `dot_general` of `x`, on the left or the right, with weights."""
    numbers = step.params["dimension_numbers"]
    (summed, weights_summed), (batch, weights_batch) = (
        tuple(map(tuple, pair if is_left else pair[::-1])) for pair in numbers
    )
    shape = x.integers.shape
    free = tuple(a for a in range(len(shape)) if a not in (*batch, *summed))
    columns = [a for a in range(weights.ndim) if a not in (*weights_batch, *weights_summed)]
    line, order = _evened(narrowed(x, free), free), [*weights_batch, *weights_summed, *columns]
    scale = _live_scale(line, free).transpose(*batch, *summed, *free)
    scale = scale.reshape(scale.shape[: len(batch) + len(summed)] + (1,) * len(columns))

    def per_result(array: np.ndarray) -> np.ndarray:
        own, ones = [weights.shape[axis] for axis in columns], [1] * len(free)
        leading = [weights.shape[axis] for axis in weights_batch]
        return array.transpose(order).reshape(leading + (ones + own if is_left else own + ones))

    multiply: Bilinear = functools.partial(lax.dot_general, dimension_numbers=numbers)
    multiply = multiply if is_left else functools.partial(operations.swapped, multiply)
    folded = weights * scale.transpose(np.argsort(order))
    return _product(line, free, multiply, weights, folded, weights_summed, per_result)


def convolution(step: Step, x: Quantity, weights: np.ndarray) -> Affine:
    image, kernel, result = step.params["dimension_numbers"]
    free, groups = (image[0], *image[2:]), step.params["feature_group_count"]
    line, features = _evened(narrowed(x, free), free), weights.shape[kernel[0]]
    scale = _live_scale(line, free).reshape(groups, -1)
    scale = np.repeat(scale, features // groups, axis=0).reshape(features, -1, *[1] * len(free[1:]))

    def per_result(array: np.ndarray) -> np.ndarray:
        return array.reshape([-1 if axis == result[1] else 1 for axis in range(weights.ndim)])

    geometry = {name: step.params[name] for name in _GEOMETRY}
    multiply = functools.partial(lax.conv_general_dilated, **geometry)
    folded = weights * scale.transpose(np.argsort(kernel))
    return _product(line, free, multiply, weights, folded, tuple(kernel[1:]), per_result)


def summed(x: Quantity, axes: Axes) -> Affine:
    """`x.sum(axes)`. Where its scale varies along the axes, the scales are the weights."""
    line, shape, listing = finely(x), x.integers.shape, x.integers.listing
    is_plain = is_constant(line.scale, axes) and line.integers.role != "input"
    if is_plain and line.integers.magnitude * np.prod([shape[axis] for axis in axes]) <= LIMIT:
        integers = line.integers.through(functools.partial(operations.reduce, "sum", axes))
        return Affine(
            integers, line.scale.squeeze(axes), np.broadcast_to(line.offset, shape).sum(axes)
        )
    free = tuple(axis for axis in constant_axes(line.scale) if axis not in axes)
    line = _evened(line, free)
    multiply, folded = functools.partial(operations.weighted_sum, axes), _live_scale(line, free)
    per_result = functools.partial(np.squeeze, axis=axes)
    bits = max(listing.weight_bits, listing.bits + SPARE_BITS)
    return _product(line, free, multiply, np.ones_like(folded), folded, axes, per_result, bits)


def _evened(x: Affine, free: Axes) -> Affine:
    """`x`, with elements that have a few long steps, such as flags, stretched over more integers.

    Weights are rounded with their elements' scales. Beside elements with many short steps, a flag
    would otherwise take the whole range of the weights.
    """
    magnitudes = np.maximum(x.integers.high, -x.integers.low).max(free, keepdims=True)
    bits, scale = np.frexp(magnitudes)[1], abs(_live_scale(x, free))
    spare = bits.max() - bits
    usual = np.where(spare <= SPARE_BITS, scale, 0).max() or np.inf
    added = np.minimum(spare, np.frexp(scale / usual)[1])
    factor = compact(2 ** np.where(added > SPARE_BITS, added, 0), added.ndim)
    if (factor == 1).all():
        return x
    return Affine(x.integers.rescaled(factor), x.scale / factor, x.offset)


def _live_scale(x: Affine, free: Axes) -> np.ndarray:
    """The scale along all but the free axes. It is 0 for constants, which then need no weights."""
    return x.scale * (x.integers.low < x.integers.high).any(free, keepdims=True)


def _product(
    x: Affine,
    free: Axes,
    multiply: Bilinear,
    weights: np.ndarray,
    folded: np.ndarray,
    summed_axes: Axes,
    per_result: Callable[[np.ndarray], np.ndarray],
    bits: int | None = None,
) -> Affine:
    """`multiply(x, weights)`, with a scale for each channel of the weights.

    Args:
        free: The axes of `x` along which elements meet the same weights.
        folded: The weights times the scales of the elements that they meet.
        summed_axes: The axes of the weights that run within one channel.
        per_result: Moves an array with one element for each channel to broadcast with the result.
    """
    integers, bits = x.integers, bits or x.integers.listing.weight_bits

    def applied(batch: np.ndarray, constant: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(operations.each(multiply, constant.astype(batch.dtype), batch))

    rounded, scale = _rounded(folded, summed_axes, bits)
    middle = applied((integers.high + integers.low)[None] / 2, rounded)[0]
    radius = applied((integers.high - integers.low)[None] / 2, abs(rounded))[0]
    if (abs(middle) + radius).max() > LIMIT // 2:  # The wider side gives up a bit.
        if bits > 2 and integers.span.bit_length() <= bits:
            bits -= 1
        elif integers.magnitude > 1:
            x, folded = shifted(x, 1), 2 * folded
        else:
            raise OverflowError
        return _product(x, free, multiply, weights, folded, summed_axes, per_result, bits)

    sums = integers.then(
        functools.partial(operations.each, multiply, rounded),
        np.rint(applied(integers.samples.astype(np.float32), rounded)),
        (np.rint(middle - radius), np.rint(middle + radius)),
        role="first sum" if integers.role == "input" else "other",
    )
    # The offset makes the result exact for the mean input, which cancels most weights' errors.
    mean = np.broadcast_to(pooled(np.mean, integers.samples, free), integers.shape)[None]
    scale = per_result(scale)
    offset = applied(x.at(mean), weights)[0] - scale * applied(mean, rounded)[0]
    # What varies within a channel, as at a padded border, goes into the integers.
    usual = np.median(offset, constant_axes(scale), keepdims=True)
    rest = np.rint((offset - usual) / scale)
    if abs(rest).max() > LIMIT // 2:
        return Affine(sums, scale, offset)
    return Affine(sums.rescaled(bias=compact(rest, rest.ndim)), scale, usual)


def _rounded(weights: np.ndarray, axes: Axes, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers of so many bits, as many negative as positive, and the scale of each channel."""
    top, largest = 2 ** (bits - 1) - 1, abs(weights).max(axes, keepdims=True)
    largest = np.where(largest > 0, largest, largest.max() or 1)

    def rounded(scale: np.ndarray) -> np.ndarray:
        return np.rint(weights / scale).clip(-top, top)

    scales = np.stack([largest * share / top for share in (_CLIPS if bits < 8 else [1])])
    errors = [((rounded(s) * s - weights) ** 2).sum(axes, keepdims=True) for s in scales]
    scale = np.take_along_axis(scales, np.argmin(errors, 0, keepdims=True), 0)[0]
    integers = rounded(scale).astype(np.int32)
    common = max(int(np.gcd.reduce(integers, None)), 1)  # all of `top`, for a plain mean
    return integers // common, scale * common

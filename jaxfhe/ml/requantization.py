"""Making narrow integers of a quantity, by a factor, a shift, a clip and perhaps a table."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxfhe.ml import operations, ranges
from jaxfhe.ml.arrays import Axes, are_whole, compact, constant_axes, is_constant, pooled
from jaxfhe.ml.tensors import LIMIT, Tensor
from jaxfhe.ml.values import Affine, Clamped, Curve, Quantity, Scaled

SPARE_BITS = 2
"""Integers may be this much wider than activations, so that a sum of four needs no rounding."""

# No channel has steps more than this much finer than another's, in units of its integers. That
# keeps factors small, and leaves a range for a channel that the samples hardly use.
_WIDEST_RATIO = 8

_MOST_TABLE_BITS = 10
_MOST_TABLE_ENTRIES = 1 << 26


class TableSizeError(Exception):
    """A function would need a table that is too large to make."""


class _Interval(NamedTuple):
    """The floats that are to be covered, and the limits that the result must keep to."""

    low: np.ndarray
    high: np.ndarray
    least: float = -np.inf
    most: float = np.inf


def narrowed(x: Quantity, axes: Axes = (), *, is_ordered: bool = False) -> Affine:
    """`x` as an affine function of narrow integers, with one scale all along `axes`.

    Args:
        is_ordered: Whether the integers must also compare along those axes as the floats do.
    """
    integers, listing = x.integers, x.integers.listing
    if isinstance(x, Scaled):
        mapped = narrowed(x.clamped, axes).mapped(x.factor, x.addend)
        return narrowed(mapped, axes, is_ordered=is_ordered)
    if isinstance(x, Affine):
        is_even = _is_ordered(x, axes) if is_ordered else is_constant(x.scale, axes)
        listing.is_input_uneven |= integers.role == "input" and not is_even
        if is_even and is_narrow(integers):
            return x
    own = constant_axes(x.at(np.ones((1, *[1] * len(integers.shape))))[0])
    shared = tuple(sorted({*own, *axes}))
    if shared not in x.narrowed:
        x.narrowed[shared] = _clipped(x, shared) or _tabulated(x, own, shared)
    return x.narrowed[shared]


def is_narrow(integers: Tensor) -> bool:
    return integers.span < 2 ** (integers.listing.bits + SPARE_BITS)


def finely(x: Quantity) -> Affine:
    """`x` as `narrowed` gives it, but with the spare bits, for what will be rounded again."""
    if not isinstance(x, Affine):
        return narrowed(x)
    if is_narrow(x.integers) or x.integers.role == "input":
        return x
    bits = x.integers.listing.bits + SPARE_BITS
    return _on_grid(x, _fitted(x, constant_axes(x.scale, x.offset), bits), bits)


def comparable(x: Quantity, axis: int) -> Tensor:
    """Integers that compare along an axis as `x` does, even well outside the samples' range."""
    line = x if isinstance(x, Affine) else narrowed(x, (axis,))
    if _is_ordered(line, (axis,)):
        return line.integers
    bits = min(x.integers.listing.bits, 10) + 4
    axes = tuple({axis, *constant_axes(line.scale, line.offset)})
    low, high = ranges.usual_range(line.at(ranges.thinned(line.integers.samples)), axes, bits)
    room = 1.5 * (high - low)
    return _on_grid(line, _Interval(low - room, high + room), bits + 2).integers


def _is_ordered(x: Affine, axes: Axes) -> bool:
    return is_constant(x.scale, axes) and is_constant(x.offset, axes) and bool(x.scale.min() >= 0)


def _clipped(x: Quantity, axes: Axes) -> Affine | None:
    """`x` by a factor, a shift and a clip; None if it needs a table.

    It does if its steps must fit between two limits, since short factors cannot give those steps.
    """
    line, limits = (x.line, (x.least, x.most)) if isinstance(x, Clamped) else (x, ())
    if not isinstance(line, Affine):
        return None
    bits = x.integers.listing.bits
    wanted = _fitted(line, axes, bits, *limits)
    if is_constant(line.scale, axes):
        step, _ = _even_step(line, wanted, bits)
        if step.max() * (2**bits - 1) > wanted.most - wanted.least:
            return None
    return _on_grid(line, wanted, bits)


def _fitted(
    x: Affine, axes: Axes, bits: int, least: float = -np.inf, most: float = np.inf
) -> _Interval:
    samples = x.at(ranges.thinned(x.integers.samples)).clip(least, most)
    points = ranges.probes(*ranges.usual_range(samples, axes, bits), least, most)
    return _Interval(*ranges.best_range(samples, points, points, 2**bits - 1), least, most)


def _on_grid(x: Affine, wanted: _Interval, bits: int) -> Affine:
    """`x`, rounded and clipped to `2**bits` even steps that cover about the wanted interval."""
    top, shared = 2**bits - 1, constant_axes(wanted.low)
    is_even = is_constant(x.scale, shared)
    if not is_even:  # Factors will be long, so the bits that cannot matter are dropped first.
        per_step = _span(wanted) / top / np.where(x.scale == 0, np.inf, abs(x.scale))
        x = shifted(x, int(np.log2(max(per_step[per_step > 0].min() / 2, 1))))
    while True:
        mean = np.rint(pooled(np.mean, x.integers.samples, constant_axes(x.scale, wanted.low)))
        step, shift = _even_step(x, wanted, bits) if is_even else _any_step(x, wanted, top, mean)
        origin, factor = _origin(wanted, step, top), np.rint(x.scale / step * 2.0**shift)
        bias = np.floor(((x.at(mean) - origin) / step + 0.5) * 2.0**shift) - factor * mean
        # A bias that would always saturate is cut to the least that does so.
        reach = x.integers.magnitude * abs(factor).max()
        bias = bias.clip(-reach, reach + top * 2.0**shift)
        if reach + abs(bias).max() <= LIMIT and shift < 31:
            return Affine(x.integers.rescaled(factor, bias, shift).clipped(top), step, origin)
        if x.integers.magnitude <= 1:
            raise OverflowError
        x = shifted(x, 1)


def _span(wanted: _Interval) -> np.ndarray:
    span = wanted.high - wanted.low
    return np.where(span > 0, span, span.max() or min(wanted.most - wanted.least, 1))


def _even_step(x: Affine, wanted: _Interval, bits: int) -> tuple[np.ndarray, int]:
    """A step for each group and a shift, with which the factors are small and exactly whole.

    Every four bits of a factor cost a rotation. So the step gives way, and comes out somewhat
    longer than was asked.
    """
    top, unit = 2**bits - 1, np.where(x.scale == 0, abs(x.scale).max() or 1, abs(x.scale))
    units = (wanted.high - wanted.low) / unit
    possible = (x.integers.high - x.integers.low).max(constant_axes(units), keepdims=True)
    floor = np.minimum(units.max() / _WIDEST_RATIO, np.where(possible > 0, possible, np.inf))
    units = np.maximum(units, np.maximum(floor, top))
    least_factor = 4 if bits <= 4 else 2 if bits <= 6 else 1
    shift = max(math.ceil(math.log2(least_factor * units.max() / top)), 0)
    factors = np.floor(top / units * 2.0**shift + 1e-9).astype(np.int64)
    common = min(shift, int(np.log2(np.min(factors & -factors))))
    return unit * 2.0**shift / factors, shift - common


def _any_step(x: Affine, wanted: _Interval, top: int, mean: np.ndarray) -> tuple[np.ndarray, int]:
    """The wanted step, and a shift at which rounding the factors costs a part of that step."""
    spread = abs(ranges.thinned(x.integers.samples) - mean).max()
    return _span(wanted) / top, int(spread).bit_length()


def _origin(wanted: _Interval, step: np.ndarray, top: int) -> np.ndarray:
    """The float for the integer 0. Limits that are reached stay exact, and else zero does."""
    low, high, least, most = wanted
    origin = (low + high - top * step) / 2
    has_zero = (origin < 0) & (origin + top * step > 0)
    origin = np.where(has_zero, np.rint(origin / step) * step, origin)
    origin = np.where(high >= most, most - top * step, np.minimum(origin, most - top * step))
    return np.where(low <= least, least, np.maximum(origin, least))


def shifted(x: Affine, bits: int) -> Affine:
    """`x` without the lowest bits of its integers."""
    middle = x.scale * (2**bits - 1) / 2
    return Affine(x.integers.rescaled(shift=bits), x.scale * 2**bits, x.offset + middle)


def _tabulated(x: Quantity, own: Axes, shared: Axes) -> Affine:
    """Any function, as a table for each group along `own`, with one scale along `shared`."""
    integers, listing = x.integers, x.integers.listing
    is_exact = integers.span <= min(listing.top, 2**_MOST_TABLE_BITS)
    is_exact |= isinstance(x, Curve) and x.has_integers and integers.span <= listing.most_exact
    index, entries = _exact_index(x, own) if is_exact else _rounded_index(x, own)
    tables, scale, offset = stored(entries, shared, listing.top, listing.most_exact)
    tables = np.moveaxis(tables, 0, -1)
    if (tables != np.arange(tables.shape[-1])).any():
        shape = *compact(tables, tables.ndim).shape[:-1], None
        tables = tables[tuple(map(slice, shape))]
        look_up = functools.partial(operations.look_up, tables)
        index = index.then(look_up, look_up(index.samples), (tables.min(-1), tables.max(-1)))
    return Affine(index, scale, offset)


def stored(entries: np.ndarray, axes: Axes, top: int, most_exact: int) -> tuple[Any, Any, Any]:
    """Floats along a first axis as integers from 0 to `top`, with their scale and their offset.

    Whole numbers stay as they are, if they span no more than `most_exact`.
    """
    low, high = pooled(np.min, entries, axes), pooled(np.max, entries, axes)
    if are_whole(entries) and entries.max() - entries.min() <= most_exact:
        low, scale = np.full_like(low, entries.min()), np.ones_like(low)
    else:
        scale = _span(_Interval(low, high)) / top
    return np.rint((entries - low) / scale).astype(np.int32), scale, low


def _counted(count: int, x: Quantity, own: Axes) -> np.ndarray:
    """The indices of a table along a first axis, unless it would be too large."""
    shape = x.integers.shape
    if count * math.prod(n for a, n in enumerate(shape) if a not in own) > _MOST_TABLE_ENTRIES:
        raise TableSizeError
    return np.arange(count, dtype=np.float64).reshape(-1, *[1] * len(shape))


def _exact_index(x: Quantity, own: Axes) -> tuple[Tensor, np.ndarray]:
    low = int(x.integers.low.min())
    entries = ranges.finite(x.at(low + _counted(x.integers.span + 1, x, own)))
    return x.integers.rescaled(bias=-low), entries


def _rounded_index(x: Quantity, own: Axes) -> tuple[Tensor, np.ndarray]:
    bits = min(x.integers.listing.bits, _MOST_TABLE_BITS)
    places, samples = _counted(2**bits, x, own), ranges.thinned(x.integers.samples)
    low, high = ranges.usual_range(samples, own, bits)
    points = ranges.probes(low - 0.5, high + 0.5, -np.inf, np.inf)
    values = ranges.finite(x.at(points))
    # A pole or a steep rise, where few samples are or none, must not take the range of the result.
    nearest = ranges.nearest(samples, points).clip(0, len(points) - 1)
    least, most = ranges.usual_range(np.take_along_axis(values, nearest, 0), own, bits)
    room = np.ceil((most - least) / 2) if are_whole(values) else (most - least) / 2
    limits = least - room, most + room
    wanted = ranges.best_range(samples, points, values.clip(*limits), 2**bits - 1)
    index = _on_grid(Affine.exactly(x.integers), _Interval(*wanted), bits)
    return index.integers, ranges.finite(x.at(index.at(places))).clip(*limits)

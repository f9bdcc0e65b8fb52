"""Choosing from samples the range that a few integers should cover.

Elements that share a range form a *group*. Functions take the `axes` along which elements are in
one group, and their results have length 1 along those.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxfhe.ml.arrays import Axes, after_batch, are_whole, compact, pooled
from jaxfhe.ml.codec import InputGrid

# At most this share of the samples can be outliers, at each end; and none if they are very few.
_OUTLIERS, _FEWEST_TO_JUDGE = 0.02, 8

# A function is tried at so many points, from this share of the samples' range below it to as far
# above.
_PROBES, _BEYOND = 257, 0.25

# A range is fitted on about so many values, but on no fewer samples than this.
_ENOUGH_VALUES, _FEWEST_SAMPLES = 1 << 22, 32

# The pieces of a grid that follows quantiles. A power of two keeps whole numbers exact. There are
# more if one integer would stand for over so many times its share of a feature's distinct values.
_SEGMENTS, _MOST_SEGMENTS, _CROWDED = 16, 256, 4


def thinned(samples: np.ndarray) -> np.ndarray:
    """As many samples as a fit needs. They are in random order."""
    return samples[: max(_ENOUGH_VALUES // samples[0].size, _FEWEST_SAMPLES)]


def usual_range(samples: np.ndarray, axes: Axes, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each group, without outliers.

    An outlier is one of the few most extreme samples, and lies so far from the others that keeping
    it would cost them a good part of their bits.
    """
    lows, highs = (end(samples, after_batch(axes), keepdims=True) for end in (np.min, np.max))
    low, high = -_short_of_the_last(-lows, -highs.max(0)), _short_of_the_last(highs, lows.min(0))
    reach = np.where(high > low, (high - low) * 2 ** (bits / 2 - 2), np.inf)
    return (
        np.where(lows >= low - reach, lows, np.inf).min(0),
        np.where(highs <= high + reach, highs, -np.inf).max(0),
    )


def _short_of_the_last(highs: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The greatest value but a few. Samples at the floor do not count, as a feature may be rare."""
    counted = (highs > floor).sum(0, keepdims=True)
    dropped = np.ceil(_OUTLIERS * counted).astype(int) * (counted >= _FEWEST_TO_JUDGE)
    return np.take_along_axis(np.sort(highs, 0), len(highs) - 1 - dropped, 0)[0]


def probes(low: np.ndarray, high: np.ndarray, least: Any, most: Any) -> np.ndarray:
    """Evenly spaced points around each range, but within limits, along a new first axis."""
    beyond = _BEYOND * (high - low)
    start, end = np.maximum(low - beyond, least), np.minimum(high + beyond, most)
    return start + (end - start) * np.linspace(0, 1, _PROBES).reshape(-1, *[1] * low.ndim)


def best_range(
    samples: np.ndarray, points: np.ndarray, values: np.ndarray, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """The part of the probed range to cover with `top` steps, for the least error in a function.

    A wider range has longer steps, and a narrower one clips more. The two squared errors are
    weighed on a histogram of the samples, to which one sample is added that might lie anywhere.

    Args:
        points: From `probes`.
        values: The function at those points.
    """
    weights = _histogram(samples, points) + 1 / _PROBES
    values = values - values.mean(0)
    slopes = np.gradient(values, axis=0)
    slopes[0] = slopes[-1] = 0  # The ends of a range are not rounded.
    rounding = np.cumsum(weights * slopes**2, 0) / (12 * top**2)
    below, above = _clipping(weights, values), _clipping(weights[::-1], values[::-1])[::-1]
    place = np.arange(_PROBES).reshape(-1, *[1] * (points.ndim - 1))

    def best_end(clipping: np.ndarray, other: np.ndarray, side: int) -> np.ndarray:
        inside = abs(rounding - np.take_along_axis(rounding, other, 0)) * (place - other) ** 2
        errors = np.where(side * (place - other) > 0, clipping + inside, np.inf)
        return errors.argmin(0, keepdims=True)

    last = np.full_like(points[:1], _PROBES - 1, int)
    for _ in range(3):
        first = best_end(below, last, -1)
        last = best_end(above, first, 1)
    return np.take_along_axis(points, first, 0)[0], np.take_along_axis(points, last, 0)[0]


def nearest(samples: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The number of the point that is nearest to each sample, or -1 or `len(points)` if beyond."""
    spacing = points[1] - points[0]
    place = np.rint((samples - points[0]) / np.where(spacing > 0, spacing, 1))
    return place.clip(-1, _PROBES).astype(int)


def _histogram(samples: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How many samples are nearest to each point. Those beyond the points are outliers."""
    place, groups = nearest(samples, points), np.arange(points[0].size).reshape(points[0].shape)
    cells = (place * groups.size + groups)[(place >= 0) & (place < _PROBES)]
    counts = np.bincount(cells, minlength=points.size)
    return counts.reshape(points.shape)


def _clipping(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each point, the squared error if all the points before it took its value."""
    total, first, second = (np.cumsum(weights * values**power, 0) for power in range(3))
    return second - 2 * values * first + values**2 * total


def even_grid(samples: np.ndarray, axes: Axes, bits: int, vocabularies: Any = 0) -> InputGrid:
    """Evenly spaced inputs. Whole numbers stay exact where there are integers enough for that.

    Args:
        vocabularies: Where this is not 0, whole numbers are tokens. They all stay exact, up to at
            least this, and one power of two of steps lies between any token and the next.
    """
    top, rank = 2**bits - 1, samples.ndim - 1
    low, high = usual_range(samples, axes, bits)
    # New inputs pass the extremes of a few samples, unless those are bounds that many reach.
    room = (high - low) * max(bits - 4, 0) / 2 / math.sqrt(len(samples))
    is_open = [pooled(np.sum, samples == end, axes) == 1 for end in (low, high)]
    low, high = (
        np.maximum(low - room * is_open[0], low.min()),
        np.minimum(high + room * is_open[1], high.max()),
    )
    is_whole = pooled(np.all, samples == np.rint(samples), axes)
    rows = pooled(np.max, np.broadcast_to(vocabularies, samples[:1].shape), axes)
    is_token = is_whole & (rows > 0)
    low = np.where(is_token, np.min(pooled(np.min, samples, axes), initial=0, where=is_token), low)
    high = np.where(is_token, np.maximum(pooled(np.max, samples, axes), rows - 1), high)
    low, high = np.where(is_whole, np.floor(low), low), np.where(is_whole, np.ceil(high), high)
    span = high - low
    exact = np.where(span <= top, top // np.maximum(span, 1) * span, top)
    spare = bits - int(np.max(span, initial=0, where=is_token)).bit_length()
    exact = np.where(is_token, span * 2 ** max(spare, 0), exact)
    tops = np.where(is_whole, exact, top * (span > 0)).astype(np.int64)
    knots = np.stack(np.broadcast_arrays(compact(low, rank), compact(high, rank)), -1)
    return InputGrid(samples.shape[1:], compact(tops, rank), knots)


def quantile_grid(samples: np.ndarray, bits: int) -> InputGrid:
    """Inputs that are spaced as the samples of each feature are, for a model that only compares.

    A few pieces, evenly filled, tell the values of a thin tail apart. But an outlier squeezes the
    rest of its piece together. A grid of many pieces then goes half by the values' ranks.
    """
    top, coarse = 2**bits - 1, np.linspace(0, 1, min(_SEGMENTS, 2 ** (bits - 1)) + 1)
    features = [np.unique(column) for column in samples.T]
    places = {
        index: np.interp(own, np.quantile(own, coarse), coarse)
        for index, own in enumerate(features)
        if len(own) > 1 and not (np.ptp(own) <= top and are_whole(own))
    }
    is_crowded = any(
        np.bincount(np.rint(own * top).astype(int)).max() > max(_CROWDED * len(own) / top, 1)
        for own in places.values()
    )
    shares = np.linspace(0, 1, min(_MOST_SEGMENTS, 2**bits) + 1) if is_crowded else coarse
    tops, knots = [], []
    for index, own in enumerate(features):
        tops.append(top if index in places else int(np.ptp(own)))
        if index not in places:
            knots.append(own[0] + np.ptp(own) * shares)
        elif is_crowded:
            knots.append(np.interp(shares, (places[index] + np.linspace(0, 1, len(own))) / 2, own))
        else:
            knots.append(np.quantile(own, shares))
    return InputGrid(samples.shape[1:], np.array(tops, np.int64), np.array(knots))


def finite(values: np.ndarray) -> np.ndarray:
    """A function's values along the first axis, with the nearest finite one in place of others."""
    place = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    is_finite = np.isfinite(values)
    before = np.maximum.accumulate(np.where(is_finite, place, -1), 0)
    nearest = np.where(before < 0, is_finite.argmax(0), before)
    return np.nan_to_num(np.take_along_axis(values, nearest, 0), posinf=0, neginf=0)

"""What a loop carries from tile to tile for a folded step, and how each tile adds to it.

A carry has only the digits that the step's result needs. A part of a sum may overflow those, but
arithmetic wraps, so the whole sum still comes out right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxfhe.lifting import taint
from jaxfhe.lifting.regions import Slot
from jaxfhe.lifting.steps import Step, Variable
from jaxfhe.lifting.taint import Taint
from jaxfhe.lifting.tiling.splits import Split, on_tile
from jaxfhe.lifting.values import Shape, narrowest

_OPERATIONS: dict[str, Any] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "min": lax.min,
    "max": lax.max,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
_RUNNING = {"cumsum": "add", "cumprod": "mul", "cummin": "min", "cummax": "max"}

# After so many halvings, too few running sums are left for a further one to save much.
_HALVINGS = 5


class Carry(NamedTuple):
    """A value that one tile hands to the next.

    Attributes:
        first: What it is before the first tile.
        result: The result of the step that it is after the last, if it is one.
    """

    first: Variable
    slot: Slot
    result: Variable | None = None


class Stretch(NamedTuple):
    """The elements of the folded axis that a tile has. The first is traced."""

    first: Any
    size: int


def is_ordered(step: Step, split: Split) -> bool:
    """Whether the result depends on the order in which the tiles are folded."""
    if split.fold == "scatter":
        return step.name == "scatter"
    return split.fold is not None and split.fold not in _OPERATIONS


def carries(step: Step, split: Split, slots: Mapping[Variable, Slot]) -> list[Carry]:
    """The carries of a folded step."""
    name, result = str(split.fold), step.outputs[0]

    def starting(name: str, like: Variable, shape: Shape, *held: Variable) -> Carry:
        slot = _slot(ShapedArray(shape, like.aval.dtype), [slots[v] for v in held])
        value = np.broadcast_to(identity(name, like.aval.dtype, slot.bounds), shape)
        first = Variable(ShapedArray(shape, like.aval.dtype), value)
        return Carry(first, slot, like if like in step.outputs else None)

    shape = result.aval.shape
    if name == "scan":
        taints = [Taint.SECRET if slots[v].is_secret else Taint.CLEAR for v in step.inputs]
        own = zip(split.started, step.outputs, step.bodies[0].outputs, taint.results(step, taints))
        return [
            Carry(step.inputs[n], Slot.for_any(v.aval, bool(found) or slots[v].is_secret), v)
            for n, v, is_needed, found in own
            if is_needed
        ]
    operand = step.inputs[0]
    if name == "scatter":
        is_applied = step.name == "scatter" and step.bodies
        held = [] if is_applied else [result, operand, step.inputs[2]]
        return [Carry(operand, _slot(result.aval, [slots[v] for v in held]), result)]
    if name in ("argmax", "argmin"):
        best = starting(name.removeprefix("arg"), operand, shape, operand)
        return [starting("add", result, shape, result), best]
    if name == "top_k":  # The first positions lie past the end, so that they lose every tie.
        values, positions = starting("max", result, shape, operand), step.outputs[1]
        past = step.inputs[0].aval.shape[step.params["axis"]]
        slot = Slot(shape, slots[positions].dtype, (0, past))
        first = Variable(positions.aval, np.full(shape, past, positions.aval.dtype))
        return [values, Carry(first, slot, positions)]
    if name in _RUNNING:
        shape = tuple(1 if a == step.params["axis"] else n for a, n in enumerate(shape))
        return [starting(_RUNNING[name], result, shape, result)._replace(result=None)]
    held = [result, operand] if name in ("min", "max") else [result]
    return [starting(name, result, shape, *held)]


def folded(
    step: Step, split: Split, operands: Sequence[Any], carry: Sequence[Any], stretch: Stretch
) -> tuple[list[Any], list[Any]]:
    """The next carry and the tiles of any other results, in JAX."""
    name, shape = str(split.fold), step.aval.shape
    if name == "scan":
        return _scanned(step, split, operands, carry, stretch.size)
    if name == "scatter":
        return on_tile(step, split, [*carry, *operands], shape), []
    if name == "top_k":
        return _greatest(step, operands[0], carry, stretch), []
    if name == "pick":
        return [_picked(step, split, operands, carry[0], stretch.first)], []
    if name in _RUNNING:
        tile = _running(step, carry[0], operands[0])
        return [lax.index_in_dim(tile, stretch.size - 1, step.params["axis"])], [tile]
    (part,) = on_tile(step, split, operands, shape)
    if name in _OPERATIONS:
        return [_OPERATIONS[name](carry[0], part)], []
    position, best = carry
    reduce, beats = (lax.reduce_max, lax.gt) if name == "argmax" else (lax.reduce_min, lax.lt)
    own = reduce(operands[0], step.params["axes"])
    wins = beats(own, best)
    if jnp.issubdtype(own.dtype, jnp.floating):  # The first NaN wins.
        wins |= jnp.isnan(own) & ~jnp.isnan(best)
    part += stretch.first.astype(part.dtype)
    return [lax.select(wins, part, position), lax.select(wins, own, best)], []


def identity(name: str, dtype: Any, bounds: tuple[int, int] | None = None) -> np.ndarray:
    """What leaves values within `bounds` unchanged under an operation. By default that is 0."""
    low: Any
    if jnp.issubdtype(dtype, jnp.floating):
        low, high = -np.inf, np.inf
    else:
        own = Slot.for_any(ShapedArray((), dtype), is_secret=True).dtype
        low, high = bounds or (own.min, own.max)
    values = {"mul": 1, "max": low, "min": high, "and": -1 if low else high}
    return np.asarray(values.get(name, 0), dtype)


def _scanned(
    step: Step, split: Split, operands: Sequence[Any], carry: Sequence[Any], turns: int
) -> tuple[list[Any], list[Any]]:
    fixed, count, given = split.started.start, len(split.started), iter(carry)
    is_needed = [v is not None for v in step.bodies[0].outputs[:count]]
    state = [
        next(given) if needed else jnp.zeros(v.aval.shape, v.aval.dtype)
        for needed, v in zip(is_needed, step.outputs)
    ]
    results = step.bind(*operands[:fixed], *state, *operands[fixed:], length=turns)
    return [x for needed, x in zip(is_needed, results) if needed], results[count:]


def _running(step: Step, before: Any, tile: Any) -> Any:
    """The running results of a tile, given the last one before it."""
    axis = step.params["axis"]
    if step.name == "cumsum":
        return _running_sums(before, tile, axis, _HALVINGS)
    return lax.slice_in_dim(step.bind(lax.concatenate([before, tile], axis))[0], 1, None, 1, axis)


def _running_sums(before: Any, tile: Any, axis: int, halvings: int) -> Any:
    """Neighbours are added first, while they have few digits. Each element then takes one long sum.

    Adding `before` to all of a tile's own running sums would take nearly two.
    """
    length = tile.shape[axis]
    if not halvings or length < 2:
        return before + lax.cumsum(tile, axis)

    def part(array: Any, start: int, stop: int, stride: int = 1) -> Any:
        return lax.slice_in_dim(array, start, stop, stride, axis)

    pairs, even = length // 2, part(tile, 0, length, 2)
    odd = _running_sums(before, part(even, 0, pairs) + part(tile, 1, length, 2), axis, halvings - 1)
    even += part(lax.concatenate([before, odd], axis), 0, length - pairs)
    woven = lax.collapse(jnp.stack([part(even, 0, pairs), odd], axis + 1), axis, axis + 2)
    return lax.concatenate([woven, part(even, pairs, length - pairs)], axis)


def _picked(step: Step, split: Split, operands: Sequence[Any], so_far: Any, first: Any) -> Any:
    """What the indices read from a table, if it ends with this tile.

    An index is answered by the last tile that begins at or before it, or else by the first. So the
    tiles at the ends treat one that is out of range just as the whole table would.
    """
    place = 1 if step.name == "gather" else 1 + int(split.inputs[0] or 0)
    index, first = operands[place], first.astype(operands[place].dtype)
    shifted = [*operands[:place], index - first, *operands[place + 1 :]]
    (part,) = on_tile(step, split, shifted, so_far.shape)
    is_here = (index >= first) | (first == 0)
    if step.name == "gather":
        is_here = lax.expand_dims(is_here[..., 0], step.params["dimension_numbers"].offset_dims)
    return jnp.where(is_here, part, so_far)


def _greatest(step: Step, tile: Any, carry: Sequence[Any], stretch: Stretch) -> list[Any]:
    """The greatest so far and their positions. Of equal values the earlier comes first."""
    axis, count = step.params["axis"], step.params["k"]
    values, positions = step.bind(tile, k=min(count, stretch.size))
    both = (~carry[0], ~values), (carry[1], positions + stretch.first.astype(positions.dtype))
    merged = lax.sort([lax.concatenate(x, axis) for x in both], axis, False, num_keys=2)
    values, positions = (lax.slice_in_dim(x, 0, count, axis=axis) for x in merged)
    return [~values, positions]


def _slot(aval: Any, held: Sequence[Slot]) -> Slot:
    """The slot for any value of the narrowest type that holds these; with none, of the whole."""
    slot, ranges = Slot.for_any(aval, is_secret=True), [x.bounds for x in held if x.bounds]
    if not held or len(ranges) < len(held) or not jnp.issubdtype(aval.dtype, jnp.integer):
        return slot
    dtype = narrowest(min(low for low, _ in ranges), max(high for _, high in ranges))
    if dtype.bits >= slot.dtype.bits:
        return slot
    return dataclasses.replace(slot, bounds=(dtype.min, dtype.max))

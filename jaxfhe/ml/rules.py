"""What each JAX primitive does to quantities."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxfhe.errors import UnsupportedOperationError
from jaxfhe.lifting import refusals
from jaxfhe.lifting.interpreter import ANNOTATIONS
from jaxfhe.lifting.steps import WINDOW, Step
from jaxfhe.lifting.tabulation import ELEMENTWISE
from jaxfhe.lifting.values import is_integer
from jaxfhe.ml import moves, operations, products
from jaxfhe.ml.arrays import Axes, are_whole, compact
from jaxfhe.ml.moves import Operand
from jaxfhe.ml.requantization import comparable, narrowed, stored
from jaxfhe.ml.tensors import Tensor
from jaxfhe.ml.values import Affine, Clamped, Curve, Quantity, Scaled

MOVES: dict[str, slice] = {
    **dict.fromkeys(
        [
            "broadcast_in_dim",
            "concatenate",
            "pad",
            "reshape",
            "rev",
            "slice",
            "split",
            "squeeze",
            "stack",
            "tile",
            "transpose",
            "unstack",
        ],
        slice(None),
    ),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "select_n": slice(1, None),
}
"""The primitives that rearrange some of their operands, if the others are constants."""

_COVERED = (
    "A model may have dense layers, convolutions, pooling, sums, rearrangements, embeddings, "
    "`argmax`, and elementwise functions of one array."
)


def refusal(step: Step, reason: str = _COVERED) -> UnsupportedOperationError:
    """The error for a step, at the user's line, under the name of the function that made it."""
    outer = step.written.params.get("name", step.name) if step.written is not step.equation else ""
    within = f", in `{outer}`," if outer and outer.strip("_") != step.name else ""
    return refusals.refuse(step, f"`{step.name}`{within} cannot be quantised. {reason}")


def apply(step: Step, operands: Sequence[Operand]) -> Sequence[Operand]:
    """The results of a step of which some operand is a quantity."""
    if step.name in ANNOTATIONS:
        return operands[: len(step.outputs)]
    sources = {x.integers for x in operands if isinstance(x, Quantity)}
    if step.name in ELEMENTWISE and len(sources) == 1:
        return [_elementwise(step, operands)]
    if step.name in MOVES:
        places = range(len(operands))[MOVES[step.name]]
        if all(i in places for i, x in enumerate(operands) if isinstance(x, Quantity)):
            return _move(step, operands, places)
    if step.name in _RULES:
        return [_RULES[step.name](step, *operands)]
    if step.name in ELEMENTWISE:
        raise refusal(
            step,
            "It joins two different arrays that depend on the input, as attention, a gate or "
            "layer normalisation does. Those can only be added, subtracted, or put through "
            "`maximum` or `minimum`. A softmax must come last.",
        )
    raise refusal(step)


def _elementwise(step: Step, operands: Sequence[Operand]) -> Quantity:
    """A step whose quantities are all functions of the same integers."""
    first, shape = next(x for x in operands if isinstance(x, Quantity)), step.aval.shape
    if first.integers.shape != shape:
        if any(x is not first for x in operands if isinstance(x, Quantity)):
            raise refusal(step, "Broadcast its operands to the shape of its result first.")
        wider = moves.broadcast(first, shape)
        operands, first = [wider if x is first else x for x in operands], wider
    operands = [x if isinstance(x, Quantity) else compact(x, len(shape)) for x in operands]
    return _without_table(step, operands) or Curve(first.integers, step, operands)


def _without_table(step: Step, operands: Sequence[Any]) -> Quantity | None:
    """The result, if it is affine or clamped."""
    name, is_float = step.name, not is_integer(step.aval.dtype)
    if name in ("add", "mul", "max", "min") and not isinstance(operands[0], Quantity):
        operands = operands[::-1]
    if name == "convert_element_type":
        return operands[0] if is_float else None
    match name, *operands:
        case "max" | "min", Affine() | Clamped() as x, np.ndarray() as limit if limit.size == 1:
            ends = (limit.item(), np.inf) if name == "max" else (-np.inf, limit.item())
            return x.limited(*map(float, ends))
        case "clamp", np.ndarray() as low, Affine() | Clamped() as x, np.ndarray() as high:
            is_plain = low.size == high.size == 1 and low < high
            return x.limited(float(low.item()), float(high.item())) if is_plain else None
    is_finite = all(isinstance(x, Quantity) or np.isfinite(x).all() for x in operands)
    if not is_finite and name in ("add", "sub", "mul"):
        raise refusal(step, "Its constant is infinite or NaN. In place of a mask, take a slice.")
    return _linear(name, operands) if is_float and is_finite else None


def _linear(name: str, operands: Sequence[Any]) -> Quantity | None:
    sign = -1 if name == "sub" else 1
    match name, *(x if isinstance(x, Quantity) else x.astype(np.float64) for x in operands):
        case "neg", x:
            return _mapped(x, -1.0, 0.0)
        case "add" | "sub", Affine() as a, Affine() as b:
            return Affine(a.integers, a.scale + sign * b.scale, a.offset + sign * b.offset)
        case "add" | "sub", x, np.ndarray() as addend:
            return _mapped(x, 1.0, sign * addend)
        case "sub", np.ndarray() as addend, x:
            return _mapped(x, -1.0, addend)
        case "mul", x, np.ndarray() as factor:
            return _mapped(x, factor, 0.0)
        case "div", x, np.ndarray() as divisor if divisor.all():
            return _mapped(x, 1 / divisor, 0.0)
    return None


def _mapped(x: Any, factor: Any, addend: Any) -> Quantity | None:
    """`x * factor + addend`, unless that is best left to the table that `x` needs anyway."""
    return x.mapped(factor, addend) if isinstance(x, Affine | Clamped | Scaled) else None


def _move(step: Step, operands: Sequence[Operand], places: range) -> Sequence[Operand]:
    data = [operands[place] for place in places]
    fills = step.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP

    def function(*numbers: np.ndarray) -> Sequence[Any]:
        arrays = [dict(zip(places, numbers)).get(i, x) for i, x in enumerate(operands)]
        results = step.bind(*arrays, **({"fill_value": -1} if fills else {}))
        if fills and np.min(results[0], initial=0) < 0:
            raise refusal(step, "It reads outside its array.")
        return results

    return moves.moved(function, data, step.params.get("permutation"))


def _dot_general(step: Step, left: Operand, right: Operand) -> Quantity:
    x, weights = (left, right) if isinstance(left, Quantity) else (right, left)
    assert isinstance(x, Quantity)
    return products.dense(step, x, _weights(step, weights), x is left)


def _convolution(step: Step, image: Operand, kernel: Operand) -> Quantity:
    weights = _weights(step, kernel)
    if not isinstance(image, Quantity) or step.params["batch_group_count"] != 1:
        raise refusal(step, "Its batch cannot be grouped.")
    return products.convolution(step, image, weights)


def _weights(step: Step, weights: Operand) -> np.ndarray:
    if isinstance(weights, Quantity):
        raise refusal(step, "Its weights depend on the input, as in attention. They must not.")
    if not np.isfinite(floats := weights.astype(np.float64)).all():
        raise refusal(step, "Some of its weights are NaN or infinite.")
    return floats


def _pair(step: Step, a: Quantity, b: Quantity) -> Quantity:
    """A sum, a difference, a maximum or a minimum of two quantities, as a reduction."""
    a, b = (moves.broadcast(x, step.aval.shape) for x in (a, b))
    both, axes = moves.paired(a, b), (step.aval.ndim,)
    if step.name in ("max", "min"):
        return _extreme(step.name, both, axes)
    assert isinstance(both, Affine)
    return products.summed(both.mapped(np.array([1, -1 if step.name == "sub" else 1]), 0), axes)


def _reduction(step: Step, x: Quantity) -> Quantity:
    name, axes = step.name.removeprefix("reduce_"), tuple(step.params["axes"])
    if all(x.integers.shape[axis] == 1 for axis in axes):
        return moves.reshaped(x, step.aval.shape)
    return products.summed(x, axes) if name == "sum" else _extreme(name, x, axes)


def _extreme(name: str, x: Quantity, axes: Axes) -> Quantity:
    line = narrowed(x, axes, is_ordered=True)
    integers = line.integers.through(functools.partial(operations.reduce, name, axes))
    return Affine(integers, line.scale.squeeze(axes), line.offset.squeeze(axes))


def _pooling(step: Step, x: Quantity) -> Quantity:
    name, geometry = step.name.removeprefix("reduce_window_"), {k: step.params[k] for k in WINDOW}
    untouched = 1, 1, (0, 0), 1, 1
    axes = tuple(a for a, own in enumerate(zip(*geometry.values())) if own != untouched)
    line = narrowed(x, axes, is_ordered=name != "sum")
    pool, tensor = functools.partial(operations.pool, name, geometry), line.integers
    # In int32, the bounds of a window that holds only padding are those of the type.
    low, high = np.asarray(pool(np.stack([tensor.low, tensor.high]).astype(np.int32)), np.int64)
    counts = np.asarray(operations.pool("sum", geometry, np.ones((1, *tensor.shape), np.int32)))
    if counts.max() * float(tensor.magnitude) >= 2**31 or (name != "sum" and not counts.all()):
        raise OverflowError
    integers = tensor.then(pool, pool(tensor.samples), (low, high))
    if name != "sum":
        return Affine(integers, line.scale, line.offset)
    offsets = np.broadcast_to(line.offset, tensor.shape)[None]
    with jax.enable_x64(True):
        return Affine(integers, line.scale, np.asarray(pool(offsets))[0])


def _position(step: Step, x: Quantity) -> Quantity:
    (axis,) = step.params["axes"]
    integers, position = (
        comparable(x, axis),
        functools.partial(operations.position, step.name, axis),
    )
    bounds = 0, integers.shape[axis] - 1
    return Affine.exactly(integers.then(position, position(integers.samples), bounds))


def _embedding(step: Step, table: Operand, index: Operand) -> Quantity:
    """Rows of a constant table. Each column has a scale, and an index out of range saturates."""
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    if isinstance(table, Quantity) or not isinstance(index, Quantity):
        raise refusal(step, "Only a constant table can be read at an index that is computed.")
    places = _places(step, index)
    listing, floats = places.listing, _weights(step, table)
    axes = tuple(numbers.start_index_map)
    entries, scale, offset = stored(floats[None], axes, listing.top, listing.most_exact)
    gather = functools.partial(
        lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode="clip"
    )
    read = functools.partial(operations.each, functools.partial(operations.swapped, gather))
    function, first = functools.partial(read, entries[0]), np.zeros_like(places.samples[:1])
    integers = places.then(function, function(places.samples), (0, entries.max()))
    with jax.enable_x64(True):
        scale, offset = (read(np.broadcast_to(x, floats.shape), first)[0] for x in (scale, offset))
    return Affine(integers, scale, offset)


def _places(step: Step, index: Quantity) -> Tensor:
    """The integers that an index stands for. As an input, a token may have low bits to drop."""
    line = index if isinstance(index, Affine) else narrowed(index)
    shift = max(1 - int(np.frexp(line.scale)[1].min()), 0)
    is_whole = are_whole(line.offset) and are_whole(line.at(line.integers.samples))
    if (line.scale != 0.5**shift).any() or not is_whole:
        raise refusal(step, "Its index must be an integer input, or the result of `argmax`.")
    return line.integers.rescaled(shift=shift).rescaled(bias=line.offset)


_PRIMITIVES: dict[Callable[..., Quantity], str] = {
    _dot_general: "dot_general",
    _convolution: "conv_general_dilated",
    _embedding: "gather",
    _pair: "add sub max min",
    _reduction: "reduce_sum reduce_max reduce_min",
    _pooling: "reduce_window_sum reduce_window_max reduce_window_min",
    _position: "argmax argmin",
}
_RULES = {name: rule for rule, names in _PRIMITIVES.items() for name in names.split()}

"""The ways in which one step can be computed a tile at a time.

A *split* names an axis of each operand and result. Along a *mapped* axis, a tile of the operands
gives a tile of the results, as the rows of `a` give the rows of `a @ b`. Along a *folded* axis,
each tile adds to one whole result, as the terms of a sum do. A `scan` does both at once.

A primitive that is not listed here has no split, and always runs on whole arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxfhe.circuit.kinds.tiles import Reach
from jaxfhe.lifting.interpreter import ANNOTATIONS
from jaxfhe.lifting.rules import elementwise, scatters
from jaxfhe.lifting.steps import WINDOW, Step, Variable, loop_arity
from jaxfhe.lifting.tabulation import ELEMENTWISE
from jaxfhe.lifting.values import Shape

Axes = tuple[int | None, ...]


class Split(NamedTuple):
    """One way to cut a step.

    Attributes:
        inputs: The axis of each operand that is cut; None for one that every tile takes whole.
        outputs: The axis of each result; None for one that is folded.
        fold: If a tile needs what the tiles before it found, the name under which `folds` has that.
        started: The operands that are the first values of carries, and which no tile reads.
        reach: How tiles are cut from the first operand, if they overlap or are shifted.
        ahead: The same for the results, if the step prepares such tiles for another.
    """

    inputs: Axes
    outputs: Axes = (None,)
    fold: str | None = None
    started: range = range(0)
    reach: Reach | None = None
    ahead: Reach | None = None


_SPLITS: dict[str, Callable[[Step], Iterable[Split]]] = {}

# The parameter that repeats the shape of a primitive's result.
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}

# The parameters that say how much of each axis of its first operand a primitive takes.
_SIZES = "limit_indices", "slice_sizes"


def splits_of(step: Step) -> list[Split]:
    """All the ways to cut a step."""
    if step.name not in _SPLITS or not all(v.aval.size for v in step.inputs + step.outputs):
        return []
    # Each tile would round its share of a sum, and 16 bits cannot bear that.
    is_rough = jnp.issubdtype(step.aval.dtype, jnp.floating) and step.aval.dtype.itemsize < 4
    inexact = ("add", "mul", "cumsum", "cumprod") if is_rough else ()
    return [s for s in _SPLITS[step.name](step) if s.fold not in inexact and length(step, s) > 1]


def length(step: Step, split: Split) -> int:
    """The most parts into which the split can cut the step."""
    if split.fold == "scan":
        return step.params["length"]
    pairs = [*zip(step.inputs, split.inputs, strict=True), *zip(step.outputs, split.outputs)]
    lengths = (v.aval.shape[axis] for v, axis in pairs[bool(split.reach) :] if axis is not None)
    return math.gcd(*lengths)


def on_tile(step: Step, split: Split, operands: Sequence[Any], shape: Shape) -> list[Any]:
    """Applies the step in JAX to tiles of its operands. Its first result then has this shape."""
    if step.name in ANNOTATIONS:
        return list(operands)
    params, axis = step.params, split.inputs[0]
    changed: dict[str, Any] = {n: None for n in ("sharding", "out_sharding") if n in params}
    if split.reach and axis is not None:
        changed |= _without_edges(step, axis, operands[0].shape[axis])
    elif step.name in _SHAPE_PARAMETERS:
        changed[_SHAPE_PARAMETERS[step.name]] = shape
    elif axis is not None and (name := next((n for n in _SIZES if n in params), None)):
        sizes = list(params[name])  # The step takes the whole of the axis, or one element of it.
        sizes[axis] = 1 if sizes[axis] == 1 else operands[0].shape[axis]
        changed[name] = tuple(sizes)
    return step.bind(*operands, **changed)


def _without_edges(step: Step, axis: int, size: int) -> dict[str, Any]:
    """The parameters for a tile that has the padding, and lacks what a slice drops, on an axis."""

    def replaced(name: str, place: int, value: Any) -> dict[str, Any]:
        return {name: (*step.params[name][:place], value, *step.params[name][place + 1 :])}

    if step.name == "slice":
        return replaced("start_indices", axis, 0) | replaced("limit_indices", axis, size)
    if step.name == "pad":
        return replaced("padding_config", axis, (0, 0, 0))
    if step.name == "conv_general_dilated":
        axis = step.params["dimension_numbers"].lhs_spec.index(axis) - 2
    return replaced("padding", axis, (0, 0))


def _splits(*names: str) -> Callable[[Any], Any]:
    def register(function: Callable[[Step], Iterable[Split]]) -> Any:
        _SPLITS.update(dict.fromkeys(names, function))
        return function

    return register


def _alike(step: Step, axes: Iterable[int], count: int | None = None) -> Iterator[Split]:
    """Splits along axes that the results share with the first `count` operands, or with all.

    An operand that is broadcast along such an axis is taken whole.
    """
    for axis in axes:
        wanted = step.aval.shape[axis : axis + 1]
        inputs = [axis if v.aval.shape[axis : axis + 1] == wanted else None for v in step.inputs]
        inputs[count or len(inputs) :] = [None] * len(inputs[count or len(inputs) :])
        yield Split(tuple(inputs), (axis,) * len(step.outputs))


def _except(step: Step, *touched: int) -> list[int]:
    return [axis for axis in range(step.aval.ndim) if axis not in touched]


def _spanned(step: Step, operand: Variable) -> list[int]:
    """The axes along which an operand is as long as the result."""
    lengths = zip(operand.aval.shape, step.aval.shape, strict=True)
    return [axis for axis, (own, whole) in enumerate(lengths) if own == whole]


@_splits(*ELEMENTWISE, *elementwise.NAMES, *ANNOTATIONS, "bitcast_convert_type")
def _elementwise(step: Step) -> Iterable[Split]:
    if step.name in ANNOTATIONS and len(step.inputs) > 1:
        return []
    return _alike(step, range(min(step.aval.ndim, max(v.aval.ndim for v in step.inputs))))


@_splits("broadcast_in_dim")
def _broadcast(step: Step) -> Iterator[Split]:
    sources = {axis: n for n, axis in enumerate(step.params["broadcast_dimensions"])}
    for axis in range(step.aval.ndim):
        is_given = axis in sources and step.inputs[0].aval.shape[sources[axis]] > 1
        yield Split((sources[axis] if is_given else None,), (axis,))


@_splits("reshape", "squeeze")
def _reshape(step: Step) -> Iterator[Split]:
    """Two axes are cut alike if equally many elements lie along the axes before each."""
    old, new = step.inputs[0].aval.shape, step.aval.shape
    if step.name == "squeeze" or step.params["dimensions"] is None:
        for source in range(len(old)):
            for axis in range(len(new)):
                if math.prod(old[:source]) == math.prod(new[:axis]):
                    yield Split((source,), (axis,))


@_splits("transpose")
def _transpose(step: Step) -> Iterable[Split]:
    return [Split((source,), (axis,)) for axis, source in enumerate(step.params["permutation"])]


@_splits("stack")
def _stack(step: Step) -> Iterable[Split]:
    new = step.params["axis"]
    return [Split((a - (a > new),) * len(step.inputs), (a,)) for a in _except(step, new)]


@_splits("unstack")
def _unstack(step: Step) -> Iterable[Split]:
    old = step.params["axis"]
    return [Split((a + (a >= old),), (a,) * len(step.outputs)) for a in _except(step)]


@_splits("concatenate", "cumlogsumexp", "sort", "split")
def _along_one_axis(step: Step) -> Iterable[Split]:
    own = step.params.get("dimension", step.params.get("axis", 0))
    return _alike(step, _except(step, own))


@_splits("cummax", "cummin", "cumprod", "cumsum")
def _cumulative(step: Step) -> Iterator[Split]:
    yield from _along_one_axis(step)
    if not step.params["reverse"]:
        yield Split((step.params["axis"],), (step.params["axis"],), step.name)


@_splits("top_k")
def _greatest(step: Step) -> Iterator[Split]:
    yield from _along_one_axis(step)
    if jnp.issubdtype(step.aval.dtype, jnp.integer):
        yield Split((step.params["axis"],), (None, None), step.name)


@_splits("scan")
def _scan(step: Step) -> Iterator[Split]:
    if not step.params["reverse"]:
        fixed, carried = loop_arity(step)
        inputs = [None if n < fixed + carried else 0 for n in range(len(step.inputs))]
        outputs = [None if n < carried else 0 for n in range(len(step.outputs))]
        yield Split(tuple(inputs), tuple(outputs), step.name, range(fixed, fixed + carried))


@_splits("rev")
def _reverse(step: Step) -> Iterable[Split]:
    return _alike(step, _except(step, *step.params["dimensions"]))


@_splits("tile")
def _part(step: Step) -> Iterable[Split]:
    return _alike(step, _spanned(step, step.inputs[0]), 1)


@_splits("dynamic_slice")
def _dynamic_slice(step: Step) -> Iterator[Split]:
    yield from _part(step)
    for axis, index in enumerate(step.inputs[1:]):
        yield from _picking(step, axis, index)


def _picking(step: Step, axis: int, index: Variable) -> Iterator[Split]:
    """The split of a table along an axis of which each index picks one element."""
    is_in_reach = step.inputs[0].aval.shape[axis] <= jnp.iinfo(index.aval.dtype).max
    if step.params["slice_sizes"][axis] == 1 and is_in_reach:
        yield Split((axis, *[None] * len(step.inputs[1:])), fold="pick")


@_splits("slice")
def _slice(step: Step) -> Iterator[Split]:
    yield from _part(step)
    strides = step.params["strides"] or [1] * step.aval.ndim
    for axis, (start, stride) in enumerate(zip(step.params["start_indices"], strides)):
        if step.aval.shape[axis] != step.inputs[0].aval.shape[axis]:
            yield Split((axis,), (axis,), reach=_reach(step.aval.shape[axis], 1, stride, -start))


def _reach(windows: int, size: int, stride: int, before: int, dilation: int = 1) -> Reach:
    return Reach(windows * stride, before, (size - 1) * dilation + 1 - stride)


@_splits("dynamic_update_slice")
def _update(step: Step) -> Iterable[Split]:
    return _alike(step, _spanned(step, step.inputs[1]), 2)


@_splits("pad")
def _pad(step: Step) -> Iterator[Split]:
    for axis, (before, after, between) in enumerate(step.params["padding_config"]):
        if not between:
            reach = Reach(step.aval.shape[axis], int(before)) if before or after else None
            yield Split((axis, None), (axis,), reach=reach)


@_splits("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _windows(step: Step) -> Iterator[Split]:
    for axis, own in enumerate(zip(*(step.params[name] for name in WINDOW))):
        (size, stride, padding, spread, dilation), count = own, step.aval.shape[axis]
        is_even = size == stride and count * size == step.inputs[0].aval.shape[axis]
        if is_even and (padding, spread, dilation) == ((0, 0), 1, 1):
            images, initial = len(step.outputs), len(step.inputs) - len(step.outputs)
            yield Split((axis,) * images + (None,) * initial, (axis,) * images)
        elif spread == 1 and step.name != "reduce_window":
            yield Split((axis,), (axis,), reach=_reach(count, size, stride, padding[0], dilation))


@_splits("argmax", "argmin", "reduce")
@_splits(*(f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum", "xor")))
def _reduction(step: Step) -> Iterator[Split]:
    axes = step.params["dimensions" if step.name == "reduce" else "axes"]
    count, name = len(step.outputs), step.name.removeprefix("reduce_")
    initial = (None,) * (len(step.inputs) - count)
    kept = [axis for axis in range(step.inputs[0].aval.ndim) if axis not in axes]
    for axis, source in enumerate(kept):
        yield Split((source,) * count + initial, (axis,) * count)
    if name != "reduce":  # whose initial value need not be an identity
        fold = {"sum": "add", "prod": "mul"}.get(name, name)
        yield from (Split((axis,), fold=fold) for axis in axes)


@_splits("dot_general")
def _product(step: Step) -> Iterator[Split]:
    summed, batch = step.params["dimension_numbers"]
    rows, columns = (
        [axis for axis in range(v.aval.ndim) if axis not in (*own, *shared)]
        for v, own, shared in zip(step.inputs, summed, batch, strict=True)
    )
    mapped: list[Axes] = [*zip(*batch), *((a, None) for a in rows), *((None, a) for a in columns)]
    yield from (Split(inputs, (axis,)) for axis, inputs in enumerate(mapped))
    yield from (Split(inputs, fold="add") for inputs in zip(*summed))


@_splits("conv_general_dilated")
def _convolution(step: Step) -> Iterator[Split]:
    image, kernel, result = step.params["dimension_numbers"]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    for n, (stride, padding, spread, dilation) in enumerate(zip(*map(step.params.get, names)), 2):
        count, size = step.aval.shape[result[n]], step.inputs[1].aval.shape[kernel[n]]
        if spread == 1:
            reach = _reach(count, size, stride, padding[0], dilation)
            yield Split((image[n], None), (result[n],), reach=reach)
    if step.params["batch_group_count"] == 1:
        yield Split((image[0], None), (result[0],))
        if step.params["feature_group_count"] == 1:
            yield Split((None, kernel[0]), (result[1],))
            yield Split((image[1], kernel[1]), fold="add")


@_splits("gather")
def _gather(step: Step) -> Iterator[Split]:
    numbers, shape = step.params["dimension_numbers"], step.inputs[0].aval.shape
    shared = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for index, axis in enumerate(_except(step, *numbers.offset_dims)):
        yield Split((shared.get(index), index), (axis,))
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    sources = [axis for axis in range(len(shape)) if axis not in dropped]
    for source, axis in zip(sources, numbers.offset_dims, strict=True):
        if source not in numbers.start_index_map and step.aval.shape[axis] == shape[source]:
            yield Split((source, None), (axis,))
    if len(numbers.start_index_map) == 1:
        yield from _picking(step, numbers.start_index_map[0], step.inputs[1])


@_splits(*scatters.SCATTERS)
def _scatter(step: Step) -> Iterator[Split]:
    numbers, updates = step.params["dimension_numbers"], step.inputs[2].aval.shape
    shared = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    listing = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    own = [index for index in range(len(listing)) if index not in shared]
    yield from (Split((a, index, listing[index]), (a,)) for index, a in shared.items())
    # Where the last update wins, only the first axis that lists them keeps their order.
    for index in own[: 1 if step.name == "scatter" else None]:
        yield Split((None, index, listing[index]), fold="scatter", started=range(1))
    windowed = _except(step, *numbers.inserted_window_dims, *shared.values())
    for axis, source in zip(windowed, numbers.update_window_dims, strict=True):
        is_indexed = axis in numbers.scatter_dims_to_operand_dims
        if not is_indexed and updates[source] == step.aval.shape[axis]:
            yield Split((axis, None, source), (axis,))

"""Rearranging the operands of a broadcast, or a stored column, in place of what is made of them.

With `m = a[:, None] == b`, a tile of `m[::-1, ::-1]` or of `m & m.T` is made of elements from
other tiles of `m`, so no loop can hold both steps. But `m[::-1, ::-1]` is also
`a[::-1, None] == b[::-1]`, which can be cut along either axis. If `m` has other readers too, that
repeats its work, so it is the last thing that the tiler tries. In the same way `(t > 9)[::-1]` is
`t[::-1] > 9`, and a column `t` can be reversed while it is still packed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfhe.lifting import clear_steps, steps
from jaxfhe.lifting.regions import Slots
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tabulation import ELEMENTWISE
from jaxfhe.lifting.tiling import stored

_PICKS = "dynamic_slice", "gather"


def with_moves_first(body: Body, inputs: Slots) -> Body:
    """An equal body that rearranges nothing made of a broadcast or a column; or `body` itself."""
    pairs = zip(body.inputs, inputs, strict=True)
    columns = {v: (x.type.form, x.type.dtype) for v, x in pairs if x and stored.is_column(x)}
    writer, renamed = _Writer(columns), dict[Any, Variable]()
    secret = {v for v, slot in zip(body.inputs, inputs, strict=True) if slot and slot.is_secret}
    for given in body.steps:
        if not secret.isdisjoint(given.inputs):
            secret.update(given.outputs)
        step = dataclasses.replace(given, inputs=tuple(renamed.get(v, v) for v in given.inputs))
        first = step.inputs[0] if step.inputs and given.inputs[0] in secret else None
        is_placed_openly = secret.isdisjoint(given.inputs[1:])
        is_open = is_placed_openly and first in writer.spread
        with step.in_its_line():
            if is_open and (step.name in ("rev", "slice", "transpose") or _only_picks(step)):
                renamed[step.outputs[0]] = writer.moved(step)
            elif (is_open or (is_placed_openly and first in columns)) and _only_sets(step):
                renamed[step.outputs[0]] = writer.traced(_selected, step, *step.inputs)
            elif given.outputs and given.outputs[0] in secret and writer.joins_large(step):
                renamed[step.outputs[0]] = writer.traced(_overlaid, step, *step.inputs)
            else:
                writer.add(step)
    outputs = tuple(renamed.get(v, v) for v in body.outputs)
    return steps.pruned(Body(body.inputs, tuple(writer.steps), outputs)) if renamed else body


class _Writer:
    """The steps of the new body.

    Attributes:
        columns: The stored columns, and what only moves their elements, with the form and type.
        spread: The results of broadcasts, and of elementwise steps that read those or columns.
    """

    def __init__(self, columns: dict[Variable, Any]) -> None:
        self.columns = columns
        self.steps: list[Step] = []
        self.spread: set[Variable] = set()

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if step.name == "broadcast_in_dim" or step.name in ELEMENTWISE:
            sizes = (v.aval.size for v in step.inputs)
            if any(1 < n < step.aval.size for n in sizes) or self.spread.intersection(step.inputs):
                self.spread.update(step.outputs)
        if step.name in ELEMENTWISE and self.columns.keys() & step.inputs:
            self.spread.update(step.outputs)
        elif step.name in stored.MOVES and step.inputs[0] in self.columns:
            self.columns.update(dict.fromkeys(step.outputs, self.columns[step.inputs[0]]))

    def joins_large(self, step: Step) -> bool:
        """Whether it joins such arrays along their longest axis, other than alike columns."""
        kinds = set(map(self.columns.get, step.inputs))
        if step.name != "concatenate" or (len(kinds) == 1 and None not in kinds):
            return False
        is_longest = step.params["dimension"] == np.argmax(step.aval.shape)
        return bool(is_longest and {*self.spread, *self.columns}.intersection(step.inputs))

    def traced(self, function: Callable[..., Any], step: Step, *operands: Variable) -> Variable:
        """Adds the steps of `function(step, *operands)`."""
        avals = [v.plain_aval for v in operands]
        body = steps.trace(lambda *arrays: [function(step, *arrays)], avals)
        given: dict[Any, Any] = dict(zip(body.inputs, operands, strict=True))
        for own in body.steps:
            self.add(dataclasses.replace(own, inputs=tuple(given.get(v, v) for v in own.inputs)))
        (result,) = body.outputs
        assert result is not None
        return given.get(result, result)

    def moved(self, move: Step) -> Variable:
        """Adds the steps that lead to the move's operand once more, on moved operands."""
        wanted, chain, indices = {move.inputs[0]}, list[Step](), move.inputs[1:]
        for step in reversed(self.steps):
            if any(v in wanted and v in self.spread for v in step.outputs):
                chain.append(step)
                wanted.update(step.inputs if step.name in ELEMENTWISE else ())

        made: dict[Variable, Variable] = {}
        for step in reversed(chain):
            if step.name == "broadcast_in_dim":
                function = functools.partial(_moved_broadcast, step)
                made[step.outputs[0]] = self.traced(function, move, *step.inputs, *indices)
                continue
            for variable in (v for v in step.inputs if v not in made):
                made[variable] = self.traced(_moved, move, variable, *indices)
            with step.in_its_line():
                made[step.outputs[0]] = self.traced(_again, step, *(made[v] for v in step.inputs))
        return made[move.inputs[0]]


def _again(step: Step, *arrays: Any) -> Any:
    return clear_steps.bind(step, *arrays)[0]


def _moved(move: Step, array: Any, *indices: Any) -> Any:
    """Applies a move to an array that broadcasts to its operand."""
    if not array.ndim:
        return array
    if move.name in _PICKS:
        whole = jnp.broadcast_to(array, move.inputs[0].aval.shape)
        return clear_steps.bind(move, whole, *indices)[0]
    if move.name == "rev":
        return lax.rev(array, [axis for axis in move.params["dimensions"] if array.shape[axis] > 1])
    if move.name == "transpose":
        return lax.transpose(array, move.params["permutation"])
    strides = move.params["strides"] or [1] * array.ndim
    parts = zip(move.params["start_indices"], move.params["limit_indices"], strides)
    wholes = zip(array.shape, move.inputs[0].aval.shape, strict=True)
    kept = [part if own == whole else (0, 1, 1) for part, (own, whole) in zip(parts, wholes)]
    return lax.slice(array, *zip(*kept))


def _moved_broadcast(broadcast: Step, move: Step, array: Any, *indices: Any) -> Any:
    shape, axes = broadcast.aval.shape, broadcast.params["broadcast_dimensions"]
    lengths = dict(zip(axes, array.shape, strict=True))
    thin = lax.broadcast_in_dim(array, [lengths.get(a, 1) for a in range(len(shape))], axes)
    if move.name in _PICKS:
        return _moved(move, thin, *indices)
    whole = jax.eval_shape(functools.partial(_moved, move), jax.ShapeDtypeStruct(shape, bool))
    return jnp.broadcast_to(_moved(move, thin), whole.shape)


def _only_picks(step: Step) -> bool:
    return step.name in _PICKS and not stored.fills(step)


def _overlaid(join: Step, *parts: Any) -> Any:
    """A concatenation as a choice among its parts, each padded to the whole length."""
    axis, shape = join.params["dimension"], join.aval.shape
    places = lax.broadcasted_iota(np.int32, shape, axis)
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    result = None
    for start, part in zip(starts, parts):
        widths = [(0, 0, 0)] * len(shape)
        widths[axis] = start, shape[axis] - start - part.shape[axis], 0
        padded = lax.pad(part, np.zeros((), part.dtype), widths)
        result = padded if result is None else lax.select(places >= start, padded, result)
    return result


def _only_sets(step: Step) -> bool:
    return step.name == "scatter" and not step.bodies


def _selected(scatter: Step, array: Any, indices: Any, updates: Any) -> Any:
    """A scatter of clear updates at clear indices, as an elementwise choice."""
    (is_set,) = scatter.bind(jnp.zeros(array.shape, bool), indices, jnp.ones(updates.shape, bool))
    (placed,) = scatter.bind(jnp.zeros(array.shape, array.dtype), indices, updates)
    return lax.select(is_set, placed, array)

"""Stored columns in a body: which of their elements are unpacked, and where.

Any elements can be taken from a column while it is still packed. So a step that only selects from
columns, as `t[7]` and `jnp.roll(t, 1)` do, can run in the clear, on the elements' positions.
What it selects is a column again, and is unpacked a tile at a time like any other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfhe.circuit import Sizes
from jaxfhe.lifting import steps
from jaxfhe.lifting.regions import Slot, Slots, bytes_of
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tiling import splits

_JOINS = "concatenate", "stack"
_SELECTIONS = *_JOINS, "dynamic_slice", "gather", "rev", "slice", "split", "unstack"

# Tiles pass through these, so they are done on a column only on the way to a selection.
_VIEWS = "broadcast_in_dim", "copy", "reshape", "squeeze", "transpose"

MOVES = *_SELECTIONS, *_VIEWS
"""The primitives that can make a column of columns."""

# A few elements may be unpacked twice, as the first is in `t == t[0]`.
_SLACK = 1.02

# Each column is unpacked by launches of its own, which take as long as this many more elements.
_LAUNCH_ELEMENTS = 100


class Narrowed(NamedTuple):
    """A body without its selections from columns.

    Attributes:
        body: It takes the old inputs, and then the new columns.
        slots: Those of the new columns.
        sources: For each new column, the numbers of the inputs that it is selected from.
        positions: From the old inputs, with positions in place of columns, to the new columns'.
    """

    body: Body
    slots: list[Slot]
    sources: list[tuple[int, ...]]
    positions: Body


def is_column(slot: Slot | None) -> bool:
    return slot is not None and slot.type.form is not None


def fills(step: Step) -> bool:
    """Whether it is a gather that may give a value of its own, in place of an element."""
    return step.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP


def with_copies(body: Body, inputs: Slots) -> Body:
    """The body with a step for the unpacking of each column, which can then be placed like any."""
    variables, copies = list(body.inputs), []
    for index, (variable, slot) in enumerate(zip(body.inputs, inputs, strict=True)):
        readers = [step.name for step in body.steps if variable in step.inputs]
        if is_column(slot) and readers != ["copy"] and variable in body.last_reads:
            (copy,) = steps.trace(lambda x: [lax.copy_p.bind(x)], [variable.plain_aval]).steps
            (variables[index],) = copy.inputs
            copies.append(dataclasses.replace(copy, outputs=(variable,)))
    return Body(tuple(variables), (*copies, *body.steps), body.outputs)


def selected(body: Body, inputs: Slots, sizes: Sizes, most: float) -> Narrowed | None:
    """The body with its columns selected from beforehand, if that is of use.

    That may unpack an element many times. It is then done only to columns that would take over
    `most` bytes unpacked, and only for steps that tiles could not pass through.
    """
    slots = {v: slot for v, slot in zip(body.inputs, inputs, strict=True) if slot}
    sources = {v: {v} for v, slot in slots.items() if is_column(slot)}
    if not sources or any(step.equation.effects for step in body.steps):
        return None
    selections = {step for step in _moves(body, slots, sources) if step.name in _SELECTIONS}
    if not selections:
        return None
    _, read = _without(body, selections, sources)

    def is_wanted(step: Step) -> bool:
        own = sources[step.outputs[0]]
        unpacked = sum(_LAUNCH_ELEMENTS + v.aval.size for v in read if sources[v] & own)
        share = unpacked / sum(_LAUNCH_ELEMENTS + v.aval.size for v in own)
        if share < 1 or _keeps_rows(step):
            return share < 1
        plain = [dataclasses.replace(slots[v], crossing=None) for v in own]
        return share <= _SLACK or bytes_of(plain, sizes) > most

    rest, read = _without(body, set(filter(is_wanted, selections)), sources)
    new = [v for v in read if v not in body.inputs]
    if not new:
        return None
    numbers = [tuple(n for n, x in enumerate(body.inputs) if x in sources[v]) for v in new]
    return Narrowed(
        Body((*body.inputs, *new), rest, body.outputs),
        [slots[body.inputs[own[0]]].resized(v.aval.shape) for v, own in zip(new, numbers)],
        numbers,
        _on_positions(steps.pruned(Body(body.inputs, body.steps, tuple(new))), sources),
    )


def _moves(
    body: Body, slots: dict[Variable, Slot], sources: dict[Variable, set[Variable]]
) -> list[Step]:
    """The steps that only move the elements of columns. It adds their results to `sources`."""
    secret, found = {v for v, slot in slots.items() if slot.is_secret}, []
    for step in body.steps:
        if secret.isdisjoint(step.inputs):
            continue
        secret.update(step.outputs)
        count = len(step.inputs) if step.name in _JOINS else 1
        data, indices = step.inputs[:count], step.inputs[count:]
        is_move = step.name in MOVES and not fills(step) and secret.isdisjoint(indices)
        if not is_move or not all(v in sources for v in data):
            continue
        own = set().union(*(sources[v] for v in data))
        is_alike = len({(slots[v].type.form, slots[v].type.dtype) for v in own}) == 1
        if is_alike and 0 < sum(v.aval.size for v in step.outputs) <= sum(
            v.aval.size for v in data
        ):
            sources.update(dict.fromkeys(step.outputs, own))
            found.append(step)
    return found


def _without(
    body: Body, done: Collection[Step], sources: dict[Variable, Any]
) -> tuple[tuple[Step, ...], list[Variable]]:
    """The steps that are left when some selections are done, and the columns that those read."""
    rest = tuple(step for step in body.steps if step not in done)
    rest = steps.pruned(Body(body.inputs, rest, body.outputs)).steps
    made = {v for step in rest for v in step.outputs}
    read = dict.fromkeys([*(v for step in rest for v in step.inputs), *filter(None, body.outputs)])
    return rest, [v for v in read if v in sources and v not in made]


def _keeps_rows(step: Step) -> bool:
    """Whether a tile along the operand's longest axis gives a tile of the results."""
    longest = int(np.argmax(step.inputs[0].aval.shape or [0]))
    plain = (each for each in splits.splits_of(step) if not each.fold and not each.reach)
    return any(each.inputs[0] == longest for each in plain)


def _on_positions(body: Body, columns: dict[Variable, Any]) -> Body:
    """The same steps, with int32 arrays in place of the columns."""

    def run(*arrays: Any) -> list[Any]:
        known: dict[Any, Any] = dict(zip(body.inputs, arrays, strict=True))
        for step in body.steps:
            operands = [known.get(v, v.constant) for v in step.inputs]
            results = splits.on_tile(step, splits.Split((None,)), operands, step.aval.shape)
            if step.name == "dynamic_slice":  # XLA would merge a later slice, and clamp wrongly.
                results = lax.optimization_barrier(results)
            known.update(zip(step.outputs, results))
        return [known[v] for v in body.outputs]

    avals = [
        jax.core.ShapedArray(v.aval.shape, np.int32) if v in columns else v.plain_aval
        for v in body.inputs
    ]
    return steps.trace(run, avals)

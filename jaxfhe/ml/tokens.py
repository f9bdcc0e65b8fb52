"""Finding the elements of a model's input that are tokens: indices into a table, or one-hot."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxfhe.lifting import steps
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tabulation import ELEMENTWISE
from jaxfhe.ml.rules import MOVES


def vocabularies(body: Body, varying: set[Variable]) -> np.ndarray:
    """For each element of the input, the rows of the longest table that it indexes; or 0.

    Args:
        varying: The variables that depend on the input.
    """
    rows = {variable: np.zeros((), int) for variable in varying}
    for step in reversed(body.steps):
        for variable, own in _sources(step, rows, body):
            rows[variable] = np.maximum(rows[variable], own)
    return np.broadcast_to(rows[body.inputs[0]], body.inputs[0].aval.shape)


def _sources(
    step: Step, rows: dict[Variable, np.ndarray], body: Body
) -> Iterator[tuple[Variable, Any]]:
    """The operands that hold tokens, each with its vocabularies, given those of the results."""
    operands = [variable for variable in step.inputs if variable in rows]
    if not operands:
        return
    if step.name == "gather" and step.inputs[0] not in rows:
        axes = step.params["dimension_numbers"].start_index_map
        yield step.inputs[1], max(step.inputs[0].aval.shape[axis] for axis in axes)
    elif step.name == "eq" and all(v.aval.shape != step.aval.shape for v in operands):
        yield from ((variable, max(step.aval.shape)) for variable in operands)
    elif not any(rows[variable].any() for variable in step.outputs):
        return
    elif step.name in ELEMENTWISE:
        made = np.broadcast_to(rows[step.outputs[0]], step.aval.shape)
        for variable in operands:
            shape = variable.aval.shape
            spread = tuple(a for a in range(made.ndim) if shape[a : a + 1] != made.shape[a : a + 1])
            yield variable, made.max(spread).reshape(shape)
    elif step.name in MOVES:
        yield from _moved_back(step, rows, body)


def _moved_back(
    step: Step, rows: dict[Variable, np.ndarray], body: Body
) -> Iterator[tuple[Variable, Any]]:
    """Finds where each result of a rearrangement comes from, by applying it to numbered places."""
    numbers = range(len(step.inputs))
    data = numbers[MOVES[step.name]]
    settings = tuple(step.inputs[n] for n in numbers if n not in data)
    if any(variable in rows for variable in settings):
        return  # `quantize` refuses it later.
    known = dict(zip(settings, steps.pruned(Body((), body.steps, settings))()))
    for own in (n for n in data if step.inputs[n] in rows):
        aval = step.inputs[own].aval
        arrays = [
            np.full(v.aval.shape, -1, np.int32) if n in data else known[v]
            for n, v in enumerate(step.inputs)
        ]
        arrays[own] = np.arange(aval.size, dtype=np.int32).reshape(aval.shape)
        found = np.zeros(aval.size + 1, int)  # The last is for what comes from elsewhere.
        filling = {"fill_value": -1} if "fill_value" in step.params else {}
        for places, made in zip(step.bind(*arrays, **filling), step.outputs, strict=True):
            np.maximum.at(found, np.asarray(places), rows[made])
        yield step.inputs[own], found[:-1].reshape(aval.shape)

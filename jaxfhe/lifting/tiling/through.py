"""Cutting a loop or a branch along an axis that all the steps of its bodies map.

Each element then goes through all the turns by itself, as in a `jnp.searchsorted`, so a tile can
run the whole loop.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxfhe.lifting.steps import Body, Step, Variable, loop_arity
from jaxfhe.lifting.tiling import splits
from jaxfhe.lifting.tiling.splits import Split
from jaxfhe.lifting.values import Shape

_NAMES = "cond", "scan"


def splits_of(step: Step) -> list[Split]:
    """All the ways to cut a step, with those through its bodies."""
    found = splits.splits_of(step)
    if step.name in _NAMES and all(v.aval.size for v in step.inputs + step.outputs):
        cuts = ((v, axis) for v in step.outputs for axis in range(v.aval.ndim))
        own = (_followed(step, *cut) for cut in cuts if cut[0].aval.shape[cut[1]] > 1)
        found += dict.fromkeys(each[0] for each in own if each)
    return found


def on_tile(step: Step, split: Split, operands: Sequence[Any], shape: Shape) -> list[Any]:
    """`splits.on_tile`, for those splits too. The shape is that of the first result that is cut."""
    if step.name not in _NAMES:
        return splits.on_tile(step, split, operands, shape)
    result, axis = _first_cut(step, split)
    found = _followed(step, result, axis)
    assert found and found[0] == split._replace(ahead=None)
    on_tiles = functools.partial(run, chosen=found[1], size=shape[axis])
    if step.name == "cond":
        return lax.switch(
            operands[0], [functools.partial(on_tiles, x) for x in step.bodies], *operands[1:]
        )
    (fixed, count), (body,) = loop_arity(step), step.bodies

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = on_tiles(body, *operands[:fixed], *carry, *rows)
        return [a if b is None else b for a, b in zip(carry, results)], results[count:]

    carry, sequences = list(operands[fixed : fixed + count]), list(operands[fixed + count :])
    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(turn, carry, sequences, **options)
    return [*last, *stacked]


def run(
    body: Body, *arrays: Any, chosen: Mapping[Step, Split] | None = None, size: int = 0
) -> list[Any]:
    """Runs a body in JAX, with no shardings. The `chosen` steps run on tiles of this size."""
    known: dict[Any, Any] = dict(zip(body.inputs, arrays, strict=True))
    for step in body.steps:
        operands = [known.get(v, v.constant) for v in step.inputs]
        with step.in_its_line():
            if chosen and (split := chosen.get(step)):
                result, axis = _first_cut(step, split)
                shape = tuple(size if a == axis else n for a, n in enumerate(result.aval.shape))
                results = on_tile(step, split, operands, shape)
            else:
                results = splits.on_tile(step, Split((None,)), operands, step.aval.shape)
        known.update(zip(step.outputs, results))
    return [v and jnp.asarray(known.get(v, v.constant), v.aval.dtype) for v in body.outputs]


def _first_cut(step: Step, split: Split) -> tuple[Variable, int]:
    return next((v, axis) for v, axis in zip(step.outputs, split.outputs) if axis is not None)


def _followed(step: Step, result: Variable, axis: int) -> tuple[Split, dict[Step, Split]] | None:
    """The split that cuts this axis of a result, and those of the bodies' steps; None if none."""
    # Places are the variables of the bodies, and the numbers of the step's operands and results.
    ties: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
    around: dict[Any, list[Step]] = defaultdict(list)
    fixed, count = loop_arity(step) if step.name == "scan" else (1, 0)

    def tie(outer: Any, inner: Any, is_stacked: bool) -> None:
        ties[outer].append((inner, -is_stacked))
        ties[inner].append((outer, is_stacked))

    is_scan = step.name == "scan"
    for body in step.bodies:
        for n, variable in enumerate(body.inputs, not is_scan):
            tie(("in", n), variable, is_scan and n >= fixed + count)
        for n, output in enumerate(body.outputs):
            if output:
                tie(("out", n), output, is_scan and n >= count)
        for each in body.steps:
            for variable in each.inputs + each.outputs:
                around[variable].append(each)
    for n in range(count):
        tie(("in", fixed + n), ("out", n), False)

    axes: dict[Any, int | None] = {}
    chosen: dict[Step, Split] = {}
    length = result.aval.shape[axis]
    pending: list[tuple[Any, int | None]] = [(("out", step.outputs.index(result)), axis)]
    while pending:
        place, own = pending.pop()
        if place in axes or own is None:
            if axes.setdefault(place, own) != own:
                return None
            continue
        is_variable = isinstance(place, Variable)
        if own < 0 or (is_variable and place.constant is not None):
            return None
        if is_variable and place.aval.shape[own] != length:
            return None
        axes[place] = own
        pending += [(other, own + shift) for other, shift in ties[place]]
        for each in (x for x in around[place] if x not in chosen):
            variables = each.inputs + each.outputs
            for split in splits_of(each):
                pairs = list(zip(variables, split.inputs + split.outputs))
                if not split.fold and not split.reach and (place, own) in pairs:
                    chosen[each] = split
                    pending += pairs
                    break
            else:
                return None

    inputs = tuple(axes.get(("in", n)) for n in range(len(step.inputs)))
    outputs = tuple(axes.get(("out", n)) for n in range(len(step.outputs)))
    return Split(inputs, outputs), chosen

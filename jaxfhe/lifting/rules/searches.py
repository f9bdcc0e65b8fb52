"""`jnp.searchsorted` of encrypted numbers in a clear array: a large one two steps at a time.

JAX writes the search as a `scan` that halves an interval. Lifted as it stands, each step would work
out an encrypted midpoint and convert all of its digits. But the midpoint depends only on the
*path*: the turns taken so far, read as a number. So the server lists the elements that each path
would probe, in the clear, and reads that list at the encrypted path. Each round adds one digit to
the path, and converts only that. The probes are JAX's own, so the answer is JAX's even if the array
is not sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfhe import radix
from jaxfhe._jax.tracing import numpy_for
from jaxfhe.circuit import Block
from jaxfhe.data.dtypes import DType
from jaxfhe.lifting import steps, thresholds
from jaxfhe.lifting.axes import indexed, moved, reshaped, sliced, taken
from jaxfhe.lifting.interpreter import Interpreter
from jaxfhe.lifting.positions import by_formula, listed
from jaxfhe.lifting.rules.gathers import windows_at
from jaxfhe.lifting.steps import Step
from jaxfhe.lifting.values import ClearValue, Value, integer, is_float, is_integer
from jaxfhe.lifting.wholes import whole
from jaxfhe.radix import Integer, big_tables

_PATH = DType(32, signed=False)
_MOST_TURNS = 30  # So that paths are int32.

# Comparing a query with this many keys costs less than a search with encrypted midpoints.
_MOST_COUNTED = 128


def searched(interpreter: Interpreter, step: Step, operands: Sequence[Value]) -> list[Value] | None:
    """The results of a `scan`, if it is such a search and CMuxes, or counting, are quicker."""
    if len(operands) != 4:
        return None
    keys, query, *interval = operands
    if not isinstance(keys, ClearValue) or not isinstance(query, Integer) or len(keys.shape) != 1:
        return None
    (length,), turns = keys.shape, keys.shape[0].bit_length()
    start = [end.bounds if isinstance(end, ClearValue) else None for end in interval]
    if start != [(0, 0), (length, length)] or not step.params["length"] == turns <= _MOST_TURNS:
        return None
    if not is_integer(keys.array.dtype) or (side := _side(step)) is None:
        return None
    width = query.dtype.blocks
    if not big_tables.pays_off(interpreter.graph, query.own_shape, (), [length], width, True):
        return _counted(interpreter, keys, query, side, step.aval.dtype)

    lows = listed(by_formula((1 << turns,), _low, length, turns))
    probes = taken(0, lows, keys)
    path: list[Block] = []
    done = 0
    for bits in [1] * (turns % 2) + [2] * (turns // 2):
        ahead = _at_path(_next_probes(probes, done, bits), path, done, query)
        path.insert(0, _turns(query, integer(ahead), side))
        done += bits
    xp = numpy_for(lows)
    ends = lows, xp.concatenate([lows[1:], xp.full(1, length, np.int32)])
    typed = (ClearValue(end.astype(step.aval.dtype)[:, None], (0, length)) for end in ends)
    return [indexed(_at_path(end, path, turns, query), -1, 0) for end in typed]


def _counted(
    interpreter: Interpreter, keys: ClearValue, query: Integer, side: str, dtype: Any
) -> list[Value] | None:
    """Both ends of the last interval, if the keys are few and are known to be sorted."""
    array: Any = keys.array
    if not keys.is_known or len(array) > _MOST_COUNTED or np.any(array[1:] < array[:-1]):
        return None

    def ends(keys: Any, query: Any) -> Any:
        high = jnp.searchsorted(keys, query, side, method="compare_all").astype(dtype)
        return jnp.maximum(high, 1) - 1, high

    return interpreter.call(ends, keys, query)


def on_integers(step: Step, operands: Sequence[Value]) -> tuple[Step, list[Value]] | None:
    """The same `scan` on integers, if it searches clear floats for whole numbers."""
    if len(operands) != 4:
        return None
    keys, query, *interval = operands
    numbers = isinstance(query, Integer) and whole(query)
    if not (numbers and isinstance(keys, ClearValue) and len(keys.shape) == 1 and is_float(keys)):
        return None
    side, shapes = _side(step), (keys.shape, query.shape)
    loop = side and _loop([jax.core.ShapedArray(shape, np.int32) for shape in shapes], side)
    if not side or not loop or loop.params["length"] != step.params["length"]:
        return None
    query = integer(numbers.value)
    return loop, [thresholds.as_search_keys(keys, query, side), query, *interval]


def _loop(avals: Sequence[Any], side: str) -> Step | None:
    """The `scan` of a search with keys and a query of these types."""
    search = steps.trace(lambda keys, query: [jnp.searchsorted(keys, query, side)], avals)
    return next((each for each in search.steps if each.name == "scan"), None)


def _side(step: Step) -> str | None:
    """The `side` of the search whose loop has just this body, if there is one."""
    avals = [v.plain_aval for v in step.inputs[:2]]
    for side in ("left", "right"):
        if (loop := _loop(avals, side)) and loop.bodies[0].identity == step.bodies[0].identity:
            return side
    return None


def _low(length: int, turns: int, path: Any) -> Any:
    """Where the interval starts after a path, whose top bit is its first turn and 1 is right.

    It ends where the next path's starts. An interval's midpoint is the start of its right half.
    """
    low, size = 0 * path, 0 * path + length
    for turn in reversed(range(turns)):
        is_right = path >> turn & 1
        low, size = low + is_right * (size >> 1), size + is_right >> 1
    return low


def _next_probes(probes: ClearValue, done: int, bits: int) -> ClearValue:
    """For each path of `done` turns, the 1 or 3 elements that its next turns may probe."""
    firsts = moved(lambda array: array[:: len(array) >> done + bits], probes)
    return sliced(reshaped(firsts, (1 << done, 1 << bits)), 1, 1, 1 << bits)


def _at_path(table: ClearValue, path: Sequence[Block], turns: int, query: Integer) -> Value:
    """The row of a table for each query."""
    rank, width = len(query.shape), table.shape[1]
    index = Integer.from_digits(path, _PATH, query.shape, (0, (1 << turns) - 1))
    row = windows_at(reshaped(table, (1,) * rank + table.shape), {rank: index}, (1, width))
    return reshaped(row, (*row.shape[:rank], width))


def _turns(query: Integer, probes: Integer, side: str) -> Block:
    """The digit that the next one or two turns spell."""
    is_past = radix.gt if side == "left" else radix.ge
    goes_right = is_past(reshaped(query, (*query.shape, 1)), probes)
    flags = [indexed(goes_right, -1, place) for place in range(probes.shape[-1])]
    if len(flags) == 1:
        return flags[0].digits[0]
    return 2 * flags[1].digits[0] + radix.select(flags[1], flags[2], flags[0]).digits[0]

"""The instruction that runs a plan on one tile of its arrays after another.

The loop has a `length`, in *units*. An array that it cuts has an axis whose length is a multiple of
that, so a unit may be one row of one array and a thousand elements of another. A *tile* is a run of
units. Each turn cuts a tile out of some operands, and puts a tile into some results. Other results,
such as a sum, are *carried* from turn to turn. No operand is ever copied whole.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfhe.circuit.graph.nodes import Setting
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.plans import Contents, Instruction, Plan, Register
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.run.bundles import Stored, take
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.data.columns import Column


class Reach(NamedTuple):
    """Tiles that overlap or are shifted, as those of an image do for a convolution.

    Where such a tile passes an end of its array, it repeats the element there.

    Attributes:
        extent: The elements by which all the units together advance.
        before: How many elements before the first of the array the first tile begins.
        extra: How many more elements a tile has than it advances by.
    """

    extent: int
    before: int = 0
    extra: int = 0

    def first(self, start: Any, length: int) -> Any:
        """The first element of the tile that begins at unit `start` of `length`."""
        return start * (self.extent // length) - self.before

    def size(self, units: int, length: int) -> int:
        return units * (self.extent // length) + self.extra

    def behind(self, later: Reach, count: int) -> Reach:
        """The tiles that a step with this reach and `count` results needs to give `later` tiles."""
        stride = self.extent // count
        extent, before, extra = (stride * each for each in later)
        return Reach(extent, before + self.before, extra + self.extra)


@dataclass(frozen=True, eq=False, kw_only=True)
class Tiles(Instruction):
    """A loop over tiles. It reads its operands and then the carry, and writes the carry first.

    Its plans take the operands, the carry, and the number of the tile's first unit.

    Attributes:
        cuts: For each operand, the axis along which it is cut; None if every tile takes it whole.
        reaches: For each operand, its `Reach`, if it has one.
        places: For each result that is not carried, the axis along which its tiles lie.
        runs: The units are dealt into so many equal runs, and a tile takes its share from each.
            With a run for each device, a sharded array is cut without leaving its devices.
        size: The units of a tile, in each run.
        body: The plan for a tile of that size.
        rest: The plan for the units that are left over, if any are.
    """

    cuts: tuple[int | None, ...]
    reaches: tuple[Reach | None, ...]
    places: tuple[int, ...]
    length: int
    runs: int
    size: int
    body: Plan
    rest: Plan | None

    @property
    def count(self) -> int:
        """The number of whole tiles."""
        return self.length // self.runs // self.size

    @property
    def plans(self) -> Sequence[Plan]:
        return [self.body, self.rest] if self.rest else [self.body]

    def price(self, setting: Setting) -> Price:
        return self.body.price.repeated(self.count) + (self.rest.price if self.rest else Price())

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        turns = (cut_bytes(x, self.cuts, sizes) + x.peak_bytes(sizes) for x in self.plans)
        return sum(register.share(sizes) for register in self.writes) + max(turns)

    def turns(self) -> Iterator[tuple[Plan, int, int]]:
        """For each tile, its plan, its first unit and its size."""
        done = self.count * self.size
        yield from ((self.body, start, self.size) for start in range(0, done, self.size))
        if self.rest:
            yield self.rest, done, self.length // self.runs - done

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        operands, carry = self.operands(contents)

        def turn(plan: Plan, size: int, state: Any, start: Any) -> tuple[Any, None]:
            tiles = [*self.cut(operands, start, size), *state[0], start]
            results = plan.trace(evaluator, tiles)
            return (results[: len(carry)], self.put(state[1], results[len(carry) :], start)), None

        state: Any = carry, self.blanks(evaluator.key.words)
        starts = jnp.arange(self.count, dtype=np.int32) * self.size
        state, _ = lax.scan(functools.partial(turn, self.body, self.size), state, starts)
        if self.rest:
            # Or XLA might run the last tile beside the loop, and hold the memory of both.
            done, state = lax.optimization_barrier((np.int32(self.count * self.size), state))
            state, _ = turn(self.rest, self.length // self.runs % self.size, state, done)
        return [*state[0], *state[1]]

    def operands(self, contents: Contents) -> tuple[list[Any], list[Any]]:
        """The operands, and the first carry."""
        values = [contents[register] for register in self.reads]
        return values[: len(self.cuts)], values[len(self.cuts) :]

    def blanks(self, words: int) -> list[Stored]:
        """The results that are not carried, before any tile is in them."""

        def blank(array: Register) -> Stored:
            blocks = jnp.zeros((*array.shape, array.blocks, words, 2), np.uint32)
            return Stored(blocks, jnp.zeros((*array.shape, 2), np.uint32))

        return list(map(blank, self.writes[len(self.writes) - len(self.places) :]))

    def cut(self, operands: Sequence[Any], start: Any, size: int) -> list[Any]:
        """The operands for one tile. One that is None stays so."""

        def tile(axis: int, reach: Reach | None, array: Array) -> Array:
            if reach:
                places = lax.iota(np.int32, reach.size(size, self.length))
                places = (places + reach.first(start, self.length)).clip(0, array.shape[axis] - 1)
                return take(jnp.asarray(array), places, axis)
            unit = array.shape[axis] // self.length
            dealt = self._dealt(axis, array)
            part = lax.dynamic_slice_in_dim(
                dealt, start * unit, size * unit, axis + 1, allow_negative_indices=False
            )
            return lax.collapse(part, axis, axis + 2)

        def of(operand: Any, axis: int | None, reach: Reach | None) -> Any:
            if axis is None:
                return operand
            own = functools.partial(tile, axis, reach)
            return operand.cut(own) if isinstance(operand, Column) else jax.tree.map(own, operand)

        return [of(*each) for each in zip(operands, self.cuts, self.reaches, strict=True)]

    def put(self, results: Sequence[Stored], tiles: Sequence[Stored], start: Any) -> list[Stored]:
        """The results with one more tile in each."""

        def filled(axis: int, whole: Array, tile: Array) -> Array:
            first = start * (whole.shape[axis] // self.length)
            arrays = self._dealt(axis, whole), self._dealt(axis, tile)
            updated = lax.dynamic_update_slice_in_dim(
                *arrays, first, axis + 1, allow_negative_indices=False
            )
            return updated.reshape(whole.shape)

        return [
            jax.tree.map(functools.partial(filled, axis), whole, tile)
            for axis, whole, tile in zip(self.places, results, tiles, strict=True)
        ]

    def _dealt(self, axis: int, array: Array) -> Array:
        """The array with one axis made two: the runs, and the elements of a run."""
        shape = array.shape
        return jnp.reshape(
            array, (*shape[:axis], self.runs, shape[axis] // self.runs, *shape[axis + 1 :])
        )

    def describe(self) -> str:
        return f"{self.length} units in tiles of {self.runs * self.size}"


def cut_bytes(plan: Plan, cuts: Sequence[int | None], sizes: Sizes) -> int:
    """The memory of the tiles that are cut out for one run of a plan."""
    return sum(tile.share(sizes) for tile, axis in zip(plan.inputs, cuts) if axis is not None)

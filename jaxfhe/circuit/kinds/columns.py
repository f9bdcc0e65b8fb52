"""The instructions that read a column: an array from a `PackedArray` or a `CompactList`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfhe._jax.rowwise import map_rows
from jaxfhe.backends.timing import TimeModel
from jaxfhe.circuit.graph.nodes import Setting
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.plans import Contents, Instruction, Plan, Register
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.run import unpacking
from jaxfhe.circuit.run.bundles import Stored
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.data import tags
from jaxfhe.data.columns import Column, Listed, Packed
from jaxfhe.scheme import guard, torus


@dataclass(frozen=True, eq=False, kw_only=True)
class Unpack(Instruction):
    """Makes a clean array of a pooled column, at one guarded bootstrap for each block."""

    time_model: TimeModel

    @staticmethod
    def of(column: Register, form: Packed | Listed, array: Register, setting: Setting) -> Unpack:
        model = setting.unpacking if isinstance(form, Packed) else setting.time_model
        assert model is not None
        return Unpack(reads=(column,), writes=(array,), time_model=model)

    @property
    def held_whole(self) -> Iterable[Register]:
        return self.writes

    def price(self, setting: Setting) -> Price:
        (array,) = self.writes
        size = math.prod(array.shape)
        return Price.of_levels(self.time_model, [[array.blocks]], [size], setting.shards, 1)

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        rows = sizes.rows(self.writes[0].shape) * self.writes[0].blocks
        return rows * sizes.block_bytes + max(
            sizes.row_wise_bytes(rows), self.writes[0].share(sizes)
        )

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        column: Column = contents[self.reads[0]]
        if column.places.size and len(column.masks):
            blocks = _bootstrapped(evaluator, column)
        else:
            blocks = jnp.zeros((*column.bodies.shape, evaluator.key.words), np.uint32)
        poisoned = (column.places < 0) | ~tags.accepts(evaluator.tag, column.tag)
        return [Stored(torus.widen(blocks), tags.stamp(evaluator.tag, poisoned))]

    def describe(self) -> str:
        return "unpack"


@dataclass(frozen=True, eq=False, kw_only=True)
class Rearrange(Instruction):
    """Makes pooled columns of elements of others, and unpacks nothing.

    Attributes:
        positions: A clear plan. In place of each column that is read, it takes numbers for its
            elements. It gives the numbers of the elements of each column that is written.
        sources: For each of those, the places among the reads of the columns that it draws on.
    """

    positions: Plan
    sources: tuple[tuple[int, ...], ...]

    @property
    def plans(self) -> Sequence[Plan]:
        return [self.positions]

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        given = [contents[register] for register in self.reads]

        @functools.cache
        def drawing_on(sources: tuple[int, ...]) -> tuple[Column, list[Array]]:
            operands, first = list(given), 0
            for n, column in enumerate(given):
                if isinstance(column, Column):
                    size = column.places.size
                    operands[n] = (first + jnp.arange(size, dtype=np.int32)).reshape(column.shape)
                    first += size * (n in sources)
            return _joined([given[n] for n in sources]), self.positions.trace(evaluator, operands)

        found = enumerate(map(drawing_on, self.sources))
        return [row.cut(functools.partial(_taken, positions[n])) for n, (row, positions) in found]

    def describe(self) -> str:
        return "rearrange"


def _joined(columns: Sequence[Column]) -> Column:
    """The elements of some pooled columns of one type and form, in one row."""
    rows, served = [], 0
    for column in columns:
        row = column.cut(functools.partial(_flattened, column.ndim))
        rows.append(dataclasses.replace(row, places=row.places + served * (row.places >= 0)))
        served += len(column.masks) * column.blocks_per_mask
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *rows)


def _flattened(rank: int, array: Array) -> Array:
    return jnp.reshape(array, (-1, *array.shape[rank:]))


def _taken(positions: Array, array: Array) -> Array:
    return jnp.take(array, positions, axis=0, mode="clip")


def _bootstrapped(evaluator: Evaluator, column: Column) -> Array:
    form, rule = column.form, guard.BOOLEAN * column.dtype.is_bool
    offsets = np.arange(column.dtype.blocks, dtype=np.int32)
    places = jnp.maximum(column.places, 0)[..., None] + offsets[(None,) * column.places.ndim]
    which, position = jnp.divmod(places, column.blocks_per_mask)
    masks = jnp.take(column.masks, which, axis=0, mode="clip")
    block = [jax.ShapeDtypeStruct((evaluator.key.words,), np.uint32)]
    if isinstance(form, Packed):
        key, rows = evaluator.unpacking_parts["decompression"], (masks, column.bodies, position)
        function = unpacking.PackedRows(form.bits, rule)
        return map_rows(function, key, rows, (2, 0, 0), block, key.work())[0]
    slot, upper = jnp.divmod(position, form.blocks_per_slot)
    keys = evaluator.key, evaluator.unpacking_parts["casting"]
    listed = column.bodies, masks[..., 0, :], slot, rule + guard.UPPER * upper
    work = evaluator.key.rotation.work()
    return map_rows(unpacking.listed_rows, keys, listed, (0, 1, 0, 0), block, work)[0]

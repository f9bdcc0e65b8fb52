"""Reading a table at an encrypted index by CMuxes, which `scheme.cmux` explains.

A read takes one precise rotation for each digit of the index, and one ordinary bootstrap for each
digit of the result, however long the table is. The nodes here hold the result's digits as the
CMuxes leave them: four times as large as in a block, and with more noise. `read_table` hands out
only their look-ups, so nothing else can add one of them to another block.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfhe._jax import chunks
from jaxfhe._jax.rowwise import map_groups
from jaxfhe._jax.tracing import numpy_for
from jaxfhe.backends import reading
from jaxfhe.circuit.graph.blocks import Block, clear_array, joint_shape, nodes_of
from jaxfhe.circuit.graph.nodes import CircuitError, Graph, Node, Setting, Shape, device_share
from jaxfhe.circuit.kinds.conversions import Polynomials, converted, glwe_words
from jaxfhe.circuit.kinds.lookups import lookup, refresh
from jaxfhe.circuit.plan.emitter import Computed, Emitter
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.plans import Contents, Instruction, Register
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.plan.selections import Combination
from jaxfhe.circuit.run.bundles import POISON, Working
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.scheme import cmux_noise
from jaxfhe.scheme.circuit_bootstrap import TO_GGSWS, TO_ONE_HOTS
from jaxfhe.scheme.cmux import DIGITS_PER_WORD
from jaxfhe.scheme.layouts import Layout

_CHUNK_BYTES = 1 << 31  # Rows that take this much keep any device busy.


class Field(NamedTuple):
    """A digit of an index, which is worth `bits` bits, 1 or 2, of the entry's number."""

    block: Block
    bits: int


class Arrangement(NamedTuple):
    """The roles of the axes of a result, which are also a table's axes but for its last.

    Along an axis where the index has length 1, the table's elements make up one wide entry. Along
    any other, the indices either share a table or each have their own.

    Attributes:
        indices: The shape of the index.
        table: That of the tables, of the same rank.
        entries: The length of a table's last axis.
    """

    indices: Shape
    table: Shape
    entries: int

    @staticmethod
    def of(index: Shape, table: Shape, entries: int) -> Arrangement:
        """From shapes of any ranks, of which the table's includes its last axis."""
        rank = max(len(index), len(table) - 1)
        index, table = ((1,) * (rank - len(shape)) + shape for shape in (index, table[:-1]))
        return Arrangement(index, table, entries)

    @property
    def outer(self) -> list[int]:
        return [axis for axis, length in enumerate(self.indices) if length != 1]

    @property
    def inner(self) -> list[int]:
        return [axis for axis, length in enumerate(self.indices) if length == 1]

    @property
    def tables(self) -> int:
        return math.prod(self.table[axis] for axis in self.outer)

    def layout(self, size: int, digits: int, fields: Sequence[int], is_clear: bool) -> Layout:
        """For a whole index of these fields. A clear table's top two choose its section."""
        width = digits * math.prod(self.table[axis] for axis in self.inner)
        return Layout(
            size, self.entries, width, tuple(fields[: -2 if is_clear else None]), is_clear
        )

    def stacked(self, digits: Any, core: Shape) -> Any:
        """An array `(..., entries, digits, *core)` as `(tables, entries, width, *core)`."""
        xp, rank = numpy_for(digits), len(self.table)
        whole = xp.broadcast_to(
            digits, (*self.table, self.entries, *digits.shape[-1 - len(core) :])
        )
        order = [*self.outer, rank, *self.inner, *range(rank + 1, whole.ndim)]
        return whole.transpose(order).reshape(self.tables, self.entries, -1, *core)

    def unstacked(self, entries: Array) -> Array:
        """An entry for each index, `(*outer, width, words)`, as `(*shape, digits, words)`."""
        inner = [self.table[axis] for axis in self.inner]
        split = entries.reshape(*entries.shape[:-2], *inner, -1, entries.shape[-1])
        return jnp.moveaxis(split, range(len(self.table)), [*self.outer, *self.inner])


@dataclass(frozen=True)
class _Access:
    """Digits with equal accesses are read together, as one wide entry, even of several tables."""

    accumulators: tuple[tuple[Node, int], ...]
    fields: tuple[int, ...]
    arrangement: Arrangement
    is_clear: bool


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Selected(Computed):
    """One digit of the entries that an index names. `table` holds that digit of every entry."""

    access: _Access
    table: Block

    @property
    def sources(self) -> Iterable[Node]:
        index = dict.fromkeys(node for node, _ in self.access.accumulators)
        return [*index, *nodes_of([self.table])]

    @property
    def operation(self) -> Hashable:
        return self.access

    @classmethod
    def emit(cls, nodes: Sequence[Selected], emitter: Emitter) -> None:
        access, graph = nodes[0].access, nodes[0].graph
        assert graph is not None and graph.setting.precision is not None
        size, arrangement = graph.setting.precision.params.polynomial_size, access.arrangement
        layout = arrangement.layout(size, len(nodes), access.fields, access.is_clear)
        table: Register | Combination
        if access.is_clear:
            arrays = [clear_array(node.table).astype(np.uint8) for node in nodes]
            xp = numpy_for(*arrays)
            digits = xp.stack(xp.broadcast_arrays(*arrays), axis=-1)
            table = emitter.register_of(layout.clear_polynomials(arrangement.stacked(digits, ())))
        else:
            table = emitter.combination([node.table for node in nodes])
        index = [(emitter.register_of(node), place) for node, place in access.accumulators]
        given = (table,) if isinstance(table, Register) else table.reads
        emitter.instructions.append(
            Read(
                reads=(*(register for register, _ in index), *given),
                writes=(emitter.place(nodes, cls.encoding),),
                index=index,
                table=table,
                arrangement=arrangement,
                layout=layout,
            )
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Instruction):
    """Picks an entry of a table for each index.

    Attributes:
        index: Where the accumulator of each of its digits is.
        table: The register of a clear table's polynomials, or the blocks of an encrypted one.
    """

    index: Sequence[tuple[Register, int]]
    table: Register | Combination
    arrangement: Arrangement
    layout: Layout

    @property
    def held_whole(self) -> Iterable[Register]:
        layout, tables = self.layout, self.arrangement.tables
        leaves = layout.leaves * layout.groups
        if layout.is_clear:  # The tables, and the leaves of one row. A GLWE has 2 N words.
            glwes = leaves + tables * leaves * layout.sections // (2 * DIGITS_PER_WORD)
        else:  # A block has half as many, and all are copied into their order before packing.
            glwes = tables * leaves * (1 + layout.slots // 2)
        return *self.reads, *self.writes, Register(-1, (glwes,), Polynomials, 1)

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        """Beside a chunk's work, there are the tables as polynomials and a copy of the index."""
        layout = self.layout

        def chunk(rows: int, row_bytes: int) -> int:
            return _chunk_rows(max(rows, 1), row_bytes, sizes.store_bytes) * row_bytes

        rows = sizes.rows(self.arrangement.indices)
        work = chunk(rows, reading.reading_bytes(sizes.backend, layout))
        work += rows * Polynomials.element_bytes(len(self.index), sizes.words)
        if not layout.is_clear:
            leaves = self.arrangement.tables * layout.leaves * layout.groups
            packing = reading.packing_bytes(sizes.backend, sizes.words, layout.slots)
            work = max(work, chunk(leaves, packing) + leaves * layout.slots * sizes.block_bytes)
            work += leaves * Polynomials.element_bytes(1, sizes.words)
        return work + self.writes[0].share(sizes)

    def price(self, setting: Setting) -> Price:
        return cmux_price(setting, self.arrangement, self.layout)

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        arrangement, layout, key = self.arrangement, self.layout, evaluator.key
        keys = evaluator.precise_parts["trace"], evaluator.precise_parts["scheme_switch"]
        evaluator = dataclasses.replace(evaluator, precise_parts={})
        work = key.rotation.work((), evaluator.spread_size)
        if isinstance(self.table, Register):
            # XLA would take many seconds to work out the digits of a constant while compiling.
            tables, poison = lax.optimization_barrier(jnp.asarray(contents[self.table])), None
        else:
            blocks = arrangement.stacked(self.table.trace(evaluator, contents), (key.words + 1,))
            poison = blocks[..., POISON].max(axis=1)
            slots = layout.arrange(blocks[..., :POISON])
            slots = slots.reshape(len(slots), -1, layout.slots, key.words)
            words = layout.slots if key.backend.is_simulation else glwe_words(key.words)
            glwe = jax.ShapeDtypeStruct((words,), np.uint32)
            packer = _Packer(layout.slots)
            ((tables,),) = map_groups(packer, (evaluator, keys), [slots], [2], [[glwe]], work)

        batch = tuple(arrangement.indices[axis] for axis in arrangement.outer)
        index = jnp.stack([contents[r].words[..., place, :] for r, place in self.index], axis=-2)
        own = [arrangement.table[axis] for axis in arrangement.outer]
        which = jnp.broadcast_to(lax.iota(np.int32, arrangement.tables).reshape(own), batch)
        (entries,) = map_groups(
            _EntryPicker(layout),
            (evaluator, keys, tables, poison),
            [(which, index.reshape(*batch, *index.shape[-2:]))],
            [len(batch)],
            [jax.ShapeDtypeStruct((layout.width, key.words + 1), np.uint32)],
            work,
        )
        return [Working(arrangement.unstacked(entries))]

    def describe(self) -> str:
        kind = "clear" if self.layout.is_clear else "encrypted"
        return (
            f"read {self.layout.width} digits from {self.layout.entries} {kind} entries by CMuxes"
        )


@dataclass(frozen=True)
class _Packer:
    """Packs one device's share of the polynomials, a chunk at a time."""

    slots: int

    def __call__(self, shared: Any, groups: Sequence[Array]) -> list[Any]:
        evaluator, keys = shared

        def pack(blocks: Array) -> Array:
            return reading.pack_rows(evaluator.key, keys, blocks)

        row_bytes = reading.packing_bytes(evaluator.key.backend, evaluator.key.words, self.slots)
        return [[_in_chunks(pack, groups[0], evaluator, row_bytes)]]


@dataclass(frozen=True)
class _EntryPicker:
    """Reads the entries for one device's share of the indices, a chunk at a time."""

    layout: Layout

    def __call__(self, shared: Any, groups: Sequence[Any]) -> list[Array]:
        evaluator, keys, tables, table_poison = shared

        def read(rows: tuple[Array, Array]) -> Array:
            which, index = rows
            blocks = reading.read_rows(
                evaluator.key, keys, self.layout, tables, which, index[..., :POISON]
            )
            poison = index[..., POISON].max(axis=1, keepdims=True)
            if table_poison is not None:
                poison |= table_poison[which]
            poison = jnp.broadcast_to(poison != 0, blocks.shape[:-1]).astype(np.uint32)
            return jnp.concatenate([blocks, poison[..., None]], axis=-1)

        row_bytes = reading.reading_bytes(evaluator.key.backend, self.layout)
        return [_in_chunks(read, groups[0], evaluator, row_bytes)]


def _in_chunks(function: Any, rows: Any, evaluator: Evaluator, row_bytes: int) -> Any:
    size = _chunk_rows(len(jax.tree.leaves(rows)[0]), row_bytes, evaluator.store_bytes)
    return chunks.in_chunks(function, rows, size)


def _chunk_rows(rows: int, row_bytes: int, store_bytes: int) -> int:
    return chunks.chunk_rows(rows, min(store_bytes, _CHUNK_BYTES) // row_bytes)


def cmux_price(setting: Setting, arrangement: Arrangement, layout: Layout) -> Price:
    """The price of what lies between a read's precise rotations and its last bootstraps."""
    assert setting.precision is not None
    model, rows = setting.precision.time_model, math.prod(arrangement.indices)
    launches = reading.launches(layout, device_share(rows, setting.shards), arrangement.tables)
    return Price(
        seconds=sum(model.transform_seconds(*launch) for launch in launches),
        busy_seconds=model.busy_transform_seconds * sum(map(math.prod, launches)),
    )


def can_read(setting: Setting, fields: Sequence[int], is_clear: bool) -> bool:
    """Whether the noise of a read by an index of these fields is within the parameters' bound."""
    if setting.precision is None:
        return False
    depth = sum(fields[: -2 if is_clear else None])
    return max(depth, 1) <= cmux_noise.max_depth(setting.precision.params)


def read_table(
    graph: Graph,
    index: Sequence[Field],
    shape: Shape,
    table: Sequence[Block],
    entries: int,
    row_axes: int,
) -> list[Block]:
    """The digits of one entry of a table, at noise level 1.

    Args:
        graph: Its setting must hold the precise key.
        index: The fields of a number below `entries`, lowest first.
        shape: The index is broadcast to this, and each of its elements then reads for itself.
        table: Digits whose last axis runs along the entries.
        entries: The length of that axis.
        row_axes: How many axes before it the index lacks. The others broadcast with the index.
    """
    fields, is_clear = tuple(bits for _, bits in index), not any(digit.noise for digit in table)
    if not can_read(graph.setting, fields, is_clear):
        raise CircuitError(f"These parameters cannot bear the CMuxes of {sum(fields)} bits.")
    if any(digit.low < 0 or digit.high > 3 for digit in table):
        raise CircuitError(f"{table} are not digits.")
    requests = [(block, TO_GGSWS) for block, _ in index]
    if is_clear:
        (low, bits), *top = index[-2:]
        requests[-2:] = [(sum(((1 << bits) * high for high, _ in top), low), TO_ONE_HOTS)]
    arrangement = Arrangement.of(
        shape + (1,) * row_axes, joint_shape(d.shape for d in table), entries
    )
    access = _Access(tuple(converted(graph, requests, shape)), fields, arrangement, is_clear)
    return [digit if digit.is_constant else _digit(graph, access, digit) for digit in table]


def _digit(graph: Graph, access: _Access, table: Block) -> Block:
    table = refresh(table) if table.noise > graph.setting.max_noise else table
    key = access, table, table.values
    if key not in graph.nodes:
        graph.nodes[key] = Selected(
            graph=graph,
            shape=joint_shape(access.arrangement[:2]),
            # A digit's margin is two slots on either side, so its look-up must cover four.
            values=frozenset(4 * value + slot for value in table.values for slot in range(4)),
            depth=max(table.depth, *(node.depth for node, _ in access.accumulators)),
            access=access,
            table=table,
        )
    return lookup(Block.of(graph.nodes[key]), lambda slot: slot >> 2)

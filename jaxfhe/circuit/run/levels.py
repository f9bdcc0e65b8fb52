"""Running a stage's launches on flat rows.

The live blocks of each shape sit in a store, uint32 `(slots, rows, words + 1)`. A launch gathers
its linear combinations from the stores, does one keyswitch and one blind rotation for all of them,
and scatters the extracted samples back. Its wiring is data, so a long run of launches is a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfhe.circuit.graph.tables import BOXES
from jaxfhe.circuit.run.bundles import BODY, POISON, Bundle, Stored, Working, combine, take
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.circuit.run.launches import Launch
from jaxfhe.circuit.run.wiring import Readouts, Rotations, Wiring, assign_slots

_LARGE_STORE_BYTES = 32 << 20


class Inputs(NamedTuple):
    """What comes into a stage for one shape: blocks, and any per-element table entries."""

    bundles: Sequence[Bundle]
    entries: Array | None


def row_count(inputs: Inputs) -> int:
    return len(jax.tree.leaves(inputs)[0])


class _Span(NamedTuple):
    """Where one launch's rows are in a group's tables."""

    first_rotation: Any
    first_readout: Any
    readout_count: Any


@dataclass(frozen=True)
class _SlottedWiring:
    """A wiring with its blocks put in slots, and its tables padded so that any window fits."""

    rotations: Rotations
    readouts: Readouts
    spans: _Span
    slots: np.ndarray
    slot_count: int

    @staticmethod
    def of(wiring: Wiring, launches: Sequence[Launch]) -> _SlottedWiring:
        counts = [launch.count for launch in launches]
        slots, slot_count = assign_slots(wiring, counts)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        firsts = np.searchsorted(wiring.readouts.rotations, starts).astype(np.int32)
        spans = _Span(starts[:-1], firsts[:-1], np.diff(firsts))
        arguments = wiring.rotations.arguments
        rotations = wiring.rotations._replace(
            arguments=arguments._replace(sources=slots[arguments.sources])
        )
        readouts = wiring.readouts._replace(targets=slots[wiring.readouts.targets])
        spare = max(*(launch.width for launch in launches), *spans.readout_count)
        rotations, readouts = jax.tree.map(
            lambda table: np.concatenate([table, table[-1:].repeat(spare, axis=0)]),
            (rotations, readouts),
        )
        return _SlottedWiring(rotations, readouts, spans, slots, slot_count)


def execute(
    evaluator: Evaluator,
    wirings: Sequence[Wiring],
    launches: Sequence[tuple[Launch, ...]],
    inputs: Sequence[Inputs],
    unroll: bool,
) -> list[list[Bundle]]:
    """Runs launches that each have a share for every wiring, and returns each wiring's exports."""
    groups = [
        _SlottedWiring.of(w, shares) for w, shares in zip(wirings, zip(*launches), strict=True)
    ]
    stores = [_fill(evaluator, *each) for each in zip(wirings, groups, inputs, strict=True)]
    entries = [None if each.entries is None else each.entries.T for each in inputs]
    widths = [tuple(share.width for share in launch) for launch in launches]
    launch = functools.partial(_launch, evaluator, groups, entries)
    table = np.array([group.spans for group in groups], np.int32).transpose(2, 0, 1)

    if unroll:
        for index, own in enumerate(widths):
            spans = table[index].tolist()
            counts = [_Span(*span).readout_count for span in spans]
            stores = _write(groups, stores, spans, launch(own, counts, counts, stores, spans))
            stores = [_settled(store) for store in stores]
    else:
        menu = sorted(set(widths))
        choices = np.array([menu.index(own) for own in widths], np.int32)
        most = [
            [int(g.spans.readout_count[choices == n].max()) for g in groups]
            for n in range(len(menu))
        ]
        room = np.max(most, axis=0).tolist()
        branches = [functools.partial(launch, own, counts, room) for own, counts in zip(menu, most)]

        def step(stores: list[Array], row: Any) -> tuple[list[Array], None]:
            # No span is negative. But XLA would turn a bare slice into a copy from an address that
            # changes, and so would have to rewrite a GPU's graph for every launch.
            choice, spans = row[0], lax.max(row[1], np.int32(0))
            # The branches only read the stores. Writing in them would make XLA copy a store.
            return _write(groups, stores, spans, lax.switch(choice, branches, stores, spans)), None

        stores, _ = lax.scan(step, stores, (choices, table))
    return [_export(evaluator, *each) for each in zip(wirings, groups, stores, strict=True)]


def _settled(store: Array) -> Array:
    """Has XLA write a large store now.

    Left alone, it may read the accumulators again wherever a block is used, and so keep them. They
    are twice as large. For a small store, the kernel that this saves is worth more than the memory.
    """
    return lax.optimization_barrier(store) if store.nbytes > _LARGE_STORE_BYTES else store


def _fill(evaluator: Evaluator, wiring: Wiring, group: _SlottedWiring, inputs: Inputs) -> Array:
    parts = [
        b.read(used, evaluator) for b, used in zip(inputs.bundles, wiring.imports, strict=True)
    ]
    store = lax.concatenate(parts, 1).swapaxes(0, 1)
    return lax.pad(
        store, np.uint32(0), [(0, group.slot_count - len(store), 0), (0, 0, 0), (0, 0, 0)]
    )


def _export(
    evaluator: Evaluator, wiring: Wiring, group: _SlottedWiring, store: Array
) -> list[Bundle]:
    bundles: list[Bundle] = []
    for sums, is_final in wiring.exports:
        words = combine(store, sums._replace(sources=group.slots[sums.sources]), 0).swapaxes(0, 1)
        bundles.append(Stored.of(words, evaluator.tag) if is_final else Working(words))
    return bundles


def _launch(
    evaluator: Evaluator,
    groups: Sequence[_SlottedWiring],
    entries: Sequence[Array | None],
    widths: Sequence[int],
    counts: Sequence[int],
    room: Sequence[int],
    stores: Sequence[Array],
    row: Any,
) -> list[Array]:
    """For each group, `counts` blocks read out of `widths` rotations, padded to `room`.

    `row` has the fields of each group's `_Span`.
    """
    spans = [_Span(*fields) for fields in row]
    active = [index for index, width in enumerate(widths) if width]
    rotations = {
        i: _window(groups[i].rotations, spans[i].first_rotation, widths[i]) for i in active
    }
    arguments = {i: combine(stores[i], rotations[i].arguments, 0) for i in active}
    tables = [_tables(rotations[i], entries[i], stores[i].shape[1]) for i in active]
    accumulators = evaluator.rotate(
        lax.concatenate([lax.collapse(arguments[i][..., :POISON], 0, 2) for i in active], 0),
        lax.concatenate([lax.collapse(table, 0, 2) for table in tables], 0),
    )
    results, start = [], 0
    for index, store in enumerate(stores):
        if index not in rotations:
            results.append(jnp.zeros((room[index], *store.shape[1:]), store.dtype))
            continue
        width, rows = widths[index], store.shape[1]
        own = lax.slice_in_dim(accumulators, start, start + width * rows)
        start += width * rows
        readouts = _window(groups[index].readouts, spans[index].first_readout, counts[index])
        sources = (readouts.rotations - spans[index].first_rotation).clip(max=width - 1)
        blocks = read_out(
            own.reshape(width, rows, *own.shape[1:]),
            arguments[index][..., POISON],
            readouts._replace(rotations=sources),
        )
        padding = [(0, room[index] - counts[index], 0), (0, 0, 0), (0, 0, 0)]
        results.append(lax.pad(blocks, np.uint32(0), padding))
    return results


def _tables(rotations: Rotations, entries: Array | None, rows: int) -> Array:
    """uint32 `(rotations, rows, 16)`."""
    shape = len(rotations.tables), rows, BOXES
    tables = lax.broadcast_in_dim(rotations.tables, shape, (0, 2))
    if entries is None:
        return tables
    own = take(entries, rotations.entries.reshape(-1), 0).reshape(-1, BOXES, rows).swapaxes(1, 2)
    return tables + own.astype(np.uint32) * lax.broadcast_in_dim(rotations.scales, shape, (0, 2))


def read_out(accumulators: Array, poison: Array, readouts: Readouts) -> Array:
    """Blocks `(read-outs, rows, words + 1)` from accumulators `(rotations, rows, k + 1, N)`.

    This is `scheme.rotation.extract` with its own coefficient for each read-out, written as one
    gather so that XLA makes one kernel of it. The body follows the same rule as the masks.
    """
    _, rows, polynomials, size = accumulators.shape
    shape = len(readouts.rotations), rows, (polynomials - 1) * size + 2

    def each(values: Any) -> Array:
        return lax.broadcast_in_dim(values, shape, (0,))

    row, word = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (1, 2))
    source = each(readouts.boxes) * (size // BOXES) - (word & (size - 1))
    start = (each(readouts.rotations) * rows + row) * (polynomials * size) + (word & -size)
    samples = take(accumulators.reshape(-1), (start + (source & (size - 1))).reshape(-1), 0)
    samples = samples.reshape(shape)
    samples = lax.select(source < 0, -samples, samples)
    samples = lax.select(word == shape[-1] + BODY, samples + each(readouts.offsets), samples)
    poison = lax.min(take(poison, readouts.rotations, 0), np.uint32(1))
    return lax.select(
        word == shape[-1] + POISON, lax.broadcast_in_dim(poison, shape, (0, 1)), samples
    )


def _write(
    groups: Sequence[_SlottedWiring], stores: Sequence[Array], row: Any, results: Any
) -> list[Array]:
    written, spans = [], [_Span(*fields) for fields in row]
    for group, store, span, blocks in zip(groups, stores, spans, results, strict=True):
        targets = _window(group.readouts.targets, span.first_readout, len(blocks))
        if not isinstance(targets, np.ndarray):  # idle lanes aim past the end, and are dropped
            lane = np.arange(len(blocks), dtype=np.int32)
            targets = lax.select(lane < span.readout_count, targets, lane + group.slot_count)
        numbers = lax.ScatterDimensionNumbers((1, 2), (0,), (0,))
        written.append(
            lax.scatter(store, targets[:, None], blocks, numbers, unique_indices=True, mode="drop")
        )
    return written


def _window(tables: Any, start: Any, size: int) -> Any:
    if isinstance(start, int):
        return jax.tree.map(lambda table: table[start : start + size], tables)
    return jax.tree.map(
        lambda table: lax.dynamic_slice_in_dim(table, start, size, allow_negative_indices=False),
        tables,
    )

"""Running a plan outside `jit` one tile at a time, so that it can show progress and be stopped.

The host waits for each tile before it starts the next. So when Ctrl-C ends that wait, at most one
tile is left running. Every array but the loop's own results is only read, so nothing is spoilt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from jaxfhe._jax import compiled, runtime
from jaxfhe._jax.primitives import Target
from jaxfhe.calls import pieces
from jaxfhe.calls.limits import Limit, fitted
from jaxfhe.circuit import ArrayType, Operand, Plan, Program, result_types
from jaxfhe.circuit.kinds.control import Call, Scan, Switch, While
from jaxfhe.circuit.kinds.tiles import Tiles
from jaxfhe.circuit.plan.plans import Contents, Instruction
from jaxfhe.circuit.run.bundles import Stored
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.data.array import EncryptedArray
from jaxfhe.data.columns import Column
from jaxfhe.keys.placement import default_device

_divisions: compiled.Recent[tuple[Plan | None]] = compiled.Recent(4 * compiled.MOST_PROGRAMS)


def contents_of(operand: Operand) -> Any:
    """An operand as a plan's register holds it."""
    if isinstance(operand, EncryptedArray):
        return Stored(operand._blocks, operand._tag)
    return operand.pooled() if isinstance(operand, Column) else jax.tree.leaves(operand)[0]


def run(
    program: Program,
    limit: Limit,
    evaluator: Evaluator,
    operands: Sequence[Operand],
    whole: Callable[[], list[Operand]],
) -> list[Operand]:
    """The results of a call that holds no tracer.

    Args:
        whole: Runs it as one compiled program. That is how it runs if it has no tiles, or if its
            arrays are on several devices.
    """
    arrays = [x for x in jax.tree.leaves((evaluator, operands)) if isinstance(x, jax.Array)]
    placed = {device for x in arrays if x.committed for device in x.sharding.device_set}
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    if len(placed) > 1 or has_mesh or any(jax.typeof(x).sharding.mesh.size for x in arrays):
        return at_once(whole, limit)
    device = placed.pop() if placed else default_device()
    types, target = tuple(map(ArrayType.of, operands)), Target(1, [device.platform], [device])
    found = fitted(program, types, evaluator, limit, target)
    if not _divided(found.plan, limit, program.owner) or not evaluator.key.backend.runs_on(device):
        return at_once(whole, limit)
    found.require(evaluator, target)

    price = found.plan.price
    bar = tqdm(
        total=None if price.is_open else price.bootstraps,
        unit=" bootstraps",
        unit_scale=True,
        disable=not limit.progress,
    )
    with bar, jax.enable_x64(program.x64), jax.default_device(device), jax.disable_jit(False):
        # An array on the host would be sent to the device again for every tile.
        given = jax.tree.map(_on_device, list(operands))
        runner = _Runner(found.evaluator(evaluator), limit, program.owner, bar)
        results = runner.run(found.plan, list(map(contents_of, given)))
        leaves = iter([_on_device(leaf) for leaf in jax.tree.leaves(results)])
    return [each.assemble(leaves) for each in result_types(program, types)]


def at_once(whole: Callable[[], list[Operand]], limit: Limit) -> list[Operand]:
    """Runs one compiled program, as a single tile."""
    if not limit.progress:
        return whole()
    with tqdm(total=1, unit=" tile") as bar:
        results = jax.block_until_ready(whole())
        bar.update()
    return results


def _on_device(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(compiled.own_copy(leaf))


def _divided(plan: Plan, limit: Limit, owner: compiled.Owner) -> Plan | None:
    # The pieces are kept, since what is compiled for one is found by its identity.
    key = plan, limit.progress
    return _divisions.get(key, lambda: (pieces.divided(*key),), owner)[0]


class _Runner:
    """Runs on the host the loops and branches that lead to tiles, and compiles all the rest."""

    def __init__(self, evaluator: Evaluator, limit: Limit, owner: compiled.Owner, bar: Any) -> None:
        self._evaluator, self._bar = evaluator, bar
        options = evaluator.key.backend.eager_options
        self._call = functools.partial(compiled.call, owner=owner, options=options)
        self._divided = functools.partial(_divided, limit=limit, owner=owner)

    def run(self, plan: Plan, operands: Sequence[Any]) -> list[Any]:
        if divided := self._divided(plan):
            return divided.follow(self._apply, operands)
        results = jax.block_until_ready(self._call(_run, plan, self._evaluator, list(operands)))
        self._bar.update(plan.price.bootstraps)
        return results

    def _apply(self, instruction: Instruction, contents: Contents) -> Sequence[Any]:
        if isinstance(instruction, Tiles):
            return self._tiles(instruction, contents)
        if isinstance(instruction, Scan):
            return self._scan(instruction, contents)
        if isinstance(instruction, While):
            return self._while(instruction, contents)
        if isinstance(instruction, Switch):
            return self._switch(instruction, contents)
        assert isinstance(instruction, Call)
        return self.run(instruction.plan, [contents[each] for each in instruction.reads])

    def _tiles(self, loop: Tiles, contents: Contents) -> Sequence[Any]:
        operands, carry = jax.tree.map(_on_device, loop.operands(contents))
        to_cut = [None if axis is None else x for x, axis in zip(operands, loop.cuts)]
        results = self._call(_blanks, (loop, self._evaluator.key.words))
        for plan, start, size in loop.turns():
            first = np.int32(start)
            tiles = self._call(_cut, (loop, size), to_cut, first)
            tiles = [x if tile is None else tile for x, tile in zip(operands, tiles)]
            tiles = self.run(plan, [*tiles, *carry, first])
            carry = tiles[: len(carry)]
            if results:
                results = self._call(_put, loop, results, tiles[len(carry) :], first, donates=True)
            del tiles
        return [*carry, *results]

    def _scan(self, loop: Scan, contents: Contents) -> Sequence[Any]:
        fixed, carry, sequences = jax.tree.map(_on_device, loop.operands(contents))
        stacked: list[Any] = []
        for turn in np.arange(loop.length, dtype=np.int32)[:: -1 if loop.reverse else 1]:
            rows = self.run(loop.body, [*fixed, *carry, *self._call(_rows, None, sequences, turn)])
            carry, rows = rows[: loop.carried], rows[loop.carried :]
            if rows:
                stacked = stacked or self._call(_repeated, loop.length, rows)
                stacked = self._call(_with_rows, None, stacked, rows, turn, donates=True)
            del rows
        return [*carry, *stacked]

    def _while(self, loop: While, contents: Contents) -> Sequence[Any]:
        fixed, carry = jax.tree.map(_on_device, loop.operands(contents))
        while runtime.fetch(active := self.run(loop.test, [*fixed, *carry])[0]).any():
            after = self.run(loop.body, [*fixed, *carry])
            if loop.is_mapped:
                after = self._call(While.advanced, loop, active, after, carry)
            carry = after
        return carry

    def _switch(self, switch: Switch, contents: Contents) -> Sequence[Any]:
        index, *operands = (contents[each] for each in switch.reads)
        branch = switch.branch(runtime.fetch(index))
        if self._bar.total is not None:  # It has counted the slowest branch.
            self._bar.total += branch.price.bootstraps - switch.price(branch.setting).bootstraps
        return self.run(branch, operands)


def _run(plan: Plan, evaluator: Evaluator, operands: list[Any]) -> list[Any]:
    return plan.trace(evaluator, operands)


def _blanks(static: tuple[Tiles, int]) -> list[Stored]:
    return static[0].blanks(static[1])


def _cut(static: tuple[Tiles, int], operands: list[Any], start: Any) -> list[Any]:
    return static[0].cut(operands, start, static[1])


def _put(loop: Tiles, results: list[Stored], tiles: list[Stored], start: Any) -> list[Stored]:
    return loop.put(results, tiles, start)


def _rows(_: None, arrays: list[Any], index: Any) -> list[Any]:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), arrays)


def _repeated(length: int, rows: list[Any]) -> list[Any]:
    return jax.tree.map(lambda row: lax.broadcast(row, (length,)), rows)


def _with_rows(_: None, arrays: list[Any], rows: list[Any], index: Any) -> list[Any]:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), arrays, rows)

"""Look-ups as nodes, and the instruction that runs a stage of them.

Within a stage, arrays of one shape form a *group*. A group has one `Wiring`: index tables that say
which blocks each rotation adds up and which table it applies. The groups share each level.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfhe._jax.rowwise import map_groups
from jaxfhe.circuit.graph.blocks import Block, nodes_of
from jaxfhe.circuit.graph.nodes import Node, Setting, Shape, device_share
from jaxfhe.circuit.kinds.arrays import Written
from jaxfhe.circuit.kinds.rotations import ElementTable, Rotation, rotations_of, wire
from jaxfhe.circuit.plan.balancing import balanced
from jaxfhe.circuit.plan.emitter import Computed, Emitter
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.plans import STEP_SIZE, Contents, Instruction, Register
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.plan.selections import Selection, along_last
from jaxfhe.circuit.run.bundles import Stored, Working
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.circuit.run.levels import Inputs
from jaxfhe.circuit.run.shards import ShardRunner, chunking
from jaxfhe.circuit.run.wiring import Wiring
from jaxfhe.circuit.tape.forms import Forms
from jaxfhe.circuit.tape.netlists import ROTATION_SIZE, Expansion


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Lookup(Computed):
    """A table applied to a linear combination, which is one output of a blind rotation."""

    takes_level = True

    argument: Block
    table: Mapping[int, int] | ElementTable

    @property
    def sources(self) -> Iterable[Node]:
        return [node for node, _ in self.argument.terms]

    @classmethod
    def emit(cls, nodes: Sequence[Lookup], emitter: Emitter) -> None:
        rotations = rotations_of(nodes)
        lines: dict[Any, int] = defaultdict(int)
        for rotation in rotations:
            # A digit that is only cleaned for a result belongs to the line that computed it.
            line = rotation.outputs[0][0].line or rotation.argument.terms[0][0].line
            lines[line] += math.prod(rotation.shape)
        shared = _in_levels(rotations, emitter)
        levels = {
            shape: [[each for each in level if each.shape == shape] for level in shared]
            for shape in dict.fromkeys(rotation.shape for rotation in rotations)
        }
        groups = [_group(shape, own, emitter) for shape, own in levels.items()]
        reads = tuple(register for group in groups for register in group.reads)
        writes = tuple(register for group in groups for register in group.writes)
        emitter.instructions.append(Stage(reads=reads, writes=writes, groups=groups))
        emitter.lines[emitter.instructions[-1]] = lines


class Group(NamedTuple):
    """What a stage does to the arrays of one shape.

    Attributes:
        imports: The blocks that come in.
        entries: The clear register of the tables that vary by element, if any do.
        writes: A register for each of the wiring's exports.
    """

    shape: Shape
    wiring: Wiring
    imports: Sequence[Selection]
    entries: Register | None
    writes: Sequence[Register]

    @property
    def reads(self) -> list[Register]:
        return [*(each.register for each in self.imports), *filter(None, [self.entries])]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(Instruction):
    """Levels of bootstraps that treat each element alone."""

    groups: Sequence[Group]

    @property
    def levels(self) -> tuple[tuple[int, ...], ...]:
        """For each level, the rotations for each element of each group."""
        return tuple(zip(*(group.wiring.widths for group in self.groups), strict=True))

    @property
    def held_whole(self) -> Iterable[Register]:
        return self.reads + self.writes

    def price(self, setting: Setting) -> Price:
        sizes = [math.prod(group.shape) for group in self.groups]
        model = setting.time_model
        return Price.of_levels(model, self.levels, sizes, setting.devices, setting.spread)

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        """Each group has a store. One that runs in chunks keeps its operands until the end."""
        stores = launches = written = 0
        spent, unmade = given.spent, 0
        for group in self.groups:
            rows, own = sizes.rows(group.shape), sum(r.share(sizes) for r in group.writes)
            limits = sizes.block_bytes, sizes.launch_rows, sizes.store_bytes
            chunk, row_bytes = chunking(group.wiring, max(rows, 1), *limits)
            launches += chunk * min(max(group.wiring.widths), sizes.launch_rows // chunk)
            stores += chunk * row_bytes
            if chunk < rows:
                stores, spent, unmade = stores + own, 0, given.unmade
            written += own * chunk // max(rows, 1)
        return unmade + stores + max(0, sizes.launch_bytes(launches) - spent, written - spent)

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        inputs = [
            Inputs(
                [selection.bundle(contents, group.shape) for selection in group.imports],
                along_last(contents[group.entries], group.shape) if group.entries else None,
            )
            for group in self.groups
        ]
        outputs = map_groups(
            ShardRunner([group.wiring for group in self.groups]),
            evaluator,
            inputs,
            [len(group.shape) for group in self.groups],
            [[_element(r, evaluator.key.words) for r in group.writes] for group in self.groups],
            evaluator.key.rotation.work(self.levels, evaluator.spread_size),
        )
        return [bundle for bundles in outputs for bundle in bundles]

    def expand(self, expansion: Expansion, contents: Contents) -> Sequence[Any]:
        expansion.start_stage()
        results = []
        for shape, wiring, imports, register, _ in self.groups:
            size, entries = math.prod(shape), None
            blocks = Forms.joined([each.forms(contents, shape) for each in imports], len(shape))
            if register:
                count = register.shape[-1]
                entries = np.broadcast_to(contents[register], (*shape, count)).reshape(size, count)
            exports = expansion.rotate(wiring, blocks.reshape(size, wiring.import_count), entries)
            results += [forms.reshape(*shape, forms.shape[-1]) for forms in exports]
        return results

    @property
    def expanded_size(self) -> float:
        rotations = sum(math.prod(each.shape) * sum(each.wiring.widths) for each in self.groups)
        return ROTATION_SIZE * rotations + STEP_SIZE * len(self.levels) + self.blocks_written

    def describe(self) -> str:
        return f"{len(self.levels)} levels of {sum(map(sum, self.levels))} rotations"


def _in_levels(rotations: Sequence[Rotation], emitter: Emitter) -> Sequence[Sequence[Rotation]]:
    """The levels that the scheduler gave them, balanced if levels are narrow enough to matter."""
    members: dict[int, list[Rotation]] = defaultdict(list)
    level: Mapping[Any, int] = emitter.level
    for rotation in rotations:
        members[level[rotation.outputs[0][0]]].append(rotation)
    levels, setting = [members[number] for number in sorted(members)], emitter.graph.setting
    # Hosts must compile one program, but their time models may differ in where the waves end.
    may_have_several_hosts = setting.devices > 1 and jax.process_count() > 1
    if not emitter.graph.level_worth or len(levels) == 1 or may_have_several_hosts:
        return levels

    makers: dict[Any, Rotation] = {node: each for each in rotations for node, _ in each.outputs}
    sources = {
        each: dict.fromkeys(makers[node] for node, _ in each.argument.terms if node in makers)
        for each in rotations
    }

    def rows(rotation: Rotation) -> int:
        return device_share(math.prod(rotation.shape), setting.shards)

    return balanced(levels, sources, rows, setting)


def _group(shape: Shape, levels: Sequence[Sequence[Rotation]], emitter: Emitter) -> Group:
    """Wires the rotations of one shape, and places whatever is read outside them."""
    rotations = [rotation for level in levels for rotation in level]
    made: dict[Any, None] = {node: None for each in rotations for node, _ in each.outputs}
    readers = dict.fromkeys(reader for node in made for reader in emitter.readers[node])

    # A stage runs a long batch in chunks. If it also writes the finished arrays, their digits are
    # never held whole a second time.
    def can_write(array: Written) -> bool:
        is_due = array in emitter.level and not emitter.is_known(array) and array.shape == shape
        encrypted = (node for node in array.sources if node.noise)
        return is_due and all(
            node in made or (emitter.is_known(node) and node.shape == shape) for node in encrypted
        )

    arrays = [node for node in readers if isinstance(node, Written) and can_write(node)]
    inside = {*made, *arrays}
    exported = [node for node in made if not inside.issuperset(emitter.readers[node])]

    digits = (digit for array in arrays for digit in array.digits)
    read = nodes_of([*(rotation.argument for rotation in rotations), *digits])
    imports, numbers = emitter.select([node for node in read if node not in made])
    exports = [(array.digits, True) for array in arrays]
    writes = [array.place(emitter) for array in arrays]
    if exported:
        exports.append(([Block.of(node) for node in exported], False))
        writes.append(emitter.place(exported, Lookup.encoding))
    wiring, tables = wire(levels, [each.blocks for each in imports], numbers, exports)
    entries = emitter.joined(table.entries for table in tables) if tables else None
    return Group(shape, wiring, imports, entries, writes)


def _element(register: Register, words: int) -> Any:
    """The types of the leaves of one element of a register."""

    def leaf(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.uint32)

    if register.encoding is Stored:
        return Stored(leaf(register.blocks, words, 2), leaf(2))
    return Working(leaf(register.blocks, words + 1))

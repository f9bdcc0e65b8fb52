"""The emitter: it turns the nodes of a graph into instructions.

A graph says what each block is. A plan must also say where it is. The emitter keeps the *place* of
every node that has been computed: a register, and the number of a block within it. It takes the
scheduler's batches in order and hands each to its kind, which looks up the places of its sources,
appends an instruction, and records the places of its own nodes.

For example, the four digits of a byte that is reversed are four nodes in one batch. Their kind asks
for the `combination` of their operands, which might be blocks 0 to 3 of register 2. It appends one
instruction that reverses those, and `place`s the four nodes in a new register.
"""

from __future__ import annotations

import abc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax

from jaxfhe._jax.tracing import numpy_for
from jaxfhe.circuit.graph.blocks import Block, joint_shape, nodes_of
from jaxfhe.circuit.graph.nodes import ClearArray, ClearNode, Graph, Node, Shape, ancestors
from jaxfhe.circuit.plan.plans import Instruction, Register
from jaxfhe.circuit.plan.schedule import Scheduled, schedule
from jaxfhe.circuit.plan.selections import Combination, Selection
from jaxfhe.circuit.run.bundles import Encoding, Sums, Working


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Computed(Scheduled, abc.ABC):
    """A kind of node. A subclass is all that a new kind needs.

    Whoever makes a node gives it its range (`values`) and its `noise`. The class says how its
    blocks are encoded, and `emit` gives it an `Instruction`, which knows its price and how to run.
    """

    encoding: ClassVar[Encoding] = Working

    @classmethod
    @abc.abstractmethod
    def emit(cls, nodes: Sequence[Self], emitter: Emitter) -> None:
        """Appends the instruction that computes a batch of these nodes, and places them."""


class Emitter:
    """Collects the instructions of one plan, inside the JAX trace that built its graph.

    Attributes:
        graph: The circuit that is being emitted.
        instructions: Those appended so far.
        constants: The registers of clear arrays that are known while planning.
        traced: The registers of clear arrays that are not, each with its tracer.
        level: For each node that is now being emitted, the level after which it is known.
        readers: For each node, the live nodes that read it.
        lines: For each instruction, how its work is shared among the lines of its nodes.
    """

    def __init__(self, graph: Graph) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[Register, Any] = {}
        self.traced: dict[Register, Any] = {}
        self.level: dict[Node, int] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.lines: dict[Instruction, dict[Any, int]] = {}
        self.graph = graph
        self._numbers = itertools.count()
        self._places: dict[Node, tuple[Register, int]] = {}
        self._clear_registers: dict[int, Register] = {}

    def emit(self, results: Sequence[Node]) -> None:
        """Appends what computes the graph's roots, one after another, and then `results`."""
        live = ancestors([*self.graph.roots, *results])
        for node in live:
            for source in node.sources:
                self.readers[source].append(node)
        for wanted in [*([root] for root in self.graph.roots), results]:
            nodes: list[Any] = (
                ancestors(wanted, self.is_known)
                if self.graph.roots
                else [node for node in live if not self.is_known(node)]
            )
            batches, self.level = schedule(nodes, fewest_levels=self.graph.level_worth == math.inf)
            for batch in batches:
                # A stage may have computed some of its readers along with its own nodes.
                if remaining := [node for node in batch if node not in self._places]:
                    before = len(self.instructions)
                    type(remaining[0]).emit(remaining, self)
                    for instruction in self.instructions[before:]:
                        self.lines.setdefault(instruction, {remaining[0].line: 1})

    def is_known(self, node: Node) -> bool:
        """Whether the next instruction can read the node."""
        return node in self._places or isinstance(node, ClearNode)

    def new_register(
        self, shape: Shape, encoding: Encoding | None = None, blocks: int = 0
    ) -> Register:
        """A register that holds no node yet. Without an encoding, it is clear."""
        return Register(next(self._numbers), shape, encoding, blocks)

    def place(self, nodes: Sequence[Node], encoding: Encoding, blocks: int = 0) -> Register:
        """A new register that holds the nodes in order, or one node that is `blocks` wide."""
        register = self.new_register(nodes[0].shape, encoding, blocks or len(nodes))
        self._places.update((node, (register, index)) for index, node in enumerate(nodes))
        return register

    def register_of(self, value: Node | ClearArray) -> Register:
        """The register of a node that has been placed, or of any clear array."""
        if isinstance(value, Node):
            return self._places[value][0]
        if id(value) not in self._clear_registers:
            register = self._clear_registers[id(value)] = self.new_register(value.shape)
            is_traced = isinstance(value, jax.core.Tracer)
            (self.traced if is_traced else self.constants)[register] = value
        return self._clear_registers[id(value)]

    def select(self, nodes: Sequence[Node]) -> tuple[list[Selection], dict[Node, int]]:
        """Selections that hold `nodes`, and each node's number among all of their blocks."""
        members: dict[Register, list[tuple[int, Node]]] = defaultdict(list)
        clear = []
        for node in nodes:
            if isinstance(node, ClearNode):
                clear.append(node)
            else:
                register, index = self._places[node]
                members[register].append((index, node))
        if clear:
            # In the order they were made, XLA joins an operand's digits back into one slice.
            clear.sort(key=lambda node: node.serial)
            members[self.joined([node.array[..., None] for node in clear])] = [*enumerate(clear)]
        for places in members.values():
            places.sort(key=lambda place: place[0])
        order = (node for places in members.values() for _, node in places)
        selections = [Selection(r, [index for index, _ in places]) for r, places in members.items()]
        return selections, {node: number for number, node in enumerate(order)}

    def combination(self, blocks: Sequence[Block]) -> Combination:
        """How to compute `blocks` from the registers that hold their terms."""
        selections, numbers = self.select(nodes_of(blocks))
        shape = joint_shape(block.shape for block in blocks)
        return Combination(selections, Sums.of(blocks, numbers), shape)

    def joined(self, arrays: Iterable[ClearArray]) -> Register:
        """The register of clear arrays that are broadcast, and joined along their last axis."""
        arrays = list(arrays)
        numpy = numpy_for(*arrays)
        shape = joint_shape(array.shape[:-1] for array in arrays)
        parts = [numpy.broadcast_to(array, (*shape, array.shape[-1])) for array in arrays]
        return self.register_of(numpy.concatenate(parts, -1))

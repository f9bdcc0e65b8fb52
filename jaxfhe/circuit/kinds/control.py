"""Loops and branches, whose bodies are plans of their own.

Whole arrays go in and come out, as they do at the edge of any plan. Each function here takes its
bodies' plans, its operands, and the types of its results.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfhe.circuit.graph.nodes import ClearArray, Graph, Node, Setting
from jaxfhe.circuit.kinds.arrays import BlockArray, Written
from jaxfhe.circuit.operands import ArrayType
from jaxfhe.circuit.plan.clear_side import stand_in
from jaxfhe.circuit.plan.emitter import Computed, Emitter
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.plans import Contents, Instruction, Plan
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.circuit.tape.forms import Forms
from jaxfhe.circuit.tape.netlists import Expansion

Arrays = Sequence[BlockArray | ClearArray]


def scan(
    graph: Graph,
    body: Plan,
    fixed: Arrays,
    carry: Arrays,
    sequences: Arrays,
    results: Sequence[ArrayType],
    *,
    length: int,
    reverse: bool,
) -> list[Any]:
    """`lax.scan`. The body takes the fixed arrays, the carry, and a row of each sequence."""
    instruction = functools.partial(
        Scan, body=body, fixed=len(fixed), carried=len(carry), length=length, reverse=reverse
    )
    return _call(graph, instruction, [*fixed, *carry, *sequences], results)


def while_loop(
    graph: Graph, test: Plan, body: Plan, fixed: Arrays, carry: Arrays, results: Sequence[ArrayType]
) -> list[Any]:
    """`lax.while_loop` on a clear test. Both plans take the fixed arrays and then the carry."""
    instruction = functools.partial(While, test=test, body=body, fixed=len(fixed))
    return _call(graph, instruction, [*fixed, *carry], results)


def switch(
    graph: Graph,
    index: ClearArray,
    branches: Sequence[Plan],
    operands: Arrays,
    results: Sequence[ArrayType],
) -> list[Any]:
    """`lax.switch` on a clear index, which runs one branch alone."""
    instruction = functools.partial(Switch, branches=tuple(branches))
    return _call(graph, instruction, [index, *operands], results)


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Control(Computed):
    """A loop or a branch. Its results are given nodes and tracers, which it places."""

    instruction: Callable[..., Instruction]
    operands: Sequence[Written | ClearArray]
    results: Arrays

    @property
    def sources(self) -> Iterable[Node]:
        return (operand for operand in self.operands if isinstance(operand, Node))

    @classmethod
    def emit(cls, nodes: Sequence[Control], emitter: Emitter) -> None:
        for node in nodes:
            writes = tuple(
                result.place(emitter)
                if isinstance(result, BlockArray)
                else emitter.register_of(result)
                for result in node.results
            )
            reads = tuple(map(emitter.register_of, node.operands))
            emitter.instructions.append(node.instruction(reads=reads, writes=writes))


def _call(
    graph: Graph,
    instruction: Callable[..., Instruction],
    operands: Arrays,
    types: Sequence[ArrayType],
) -> list[Any]:
    written = [Written.of(graph, x) if isinstance(x, BlockArray) else x for x in operands]
    results = [
        BlockArray.given(graph, t.shape, t.dtype) if t.kind == "encrypted" else stand_in(t.aval)
        for t in types
    ]
    graph.roots.append(
        Control(
            graph=graph,
            shape=(),
            values=frozenset(),
            instruction=instruction,
            operands=written,
            results=results,
        )
    )
    return results


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Instruction):
    """Runs a plan once."""

    plan: Plan

    @property
    def plans(self) -> Sequence[Plan]:
        return [self.plan]

    def price(self, setting: Setting) -> Price:
        return self.plan.price

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        return self.plan.peak_bytes(sizes) + given.unmade

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        return self.plan.trace(evaluator, [contents[register] for register in self.reads])

    def describe(self) -> str:
        return "call"


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Instruction):
    """Runs a plan `length` times. It reads `fixed` arrays, `carried` ones, and then sequences."""

    body: Plan
    fixed: int
    carried: int
    length: int
    reverse: bool

    @property
    def plans(self) -> Sequence[Plan]:
        return [self.body]

    def price(self, setting: Setting) -> Price:
        return self.body.price.repeated(self.length)

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        fixed, carry, sequences = self.operands(contents)

        def turn(state: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.body.trace(evaluator, [*fixed, *state, *row])
            return results[: self.carried], results[self.carried :]

        last, stacked = lax.scan(turn, carry, sequences, self.length, self.reverse)
        return [*last, *stacked]

    def expand(self, expansion: Expansion, contents: Contents) -> Sequence[Any]:
        fixed, carry, sequences = self.operands(contents)
        rows, direction = [], -1 if self.reverse else 1
        for turn in range(self.length)[::direction]:
            row = jax.tree.map(operator.itemgetter((turn, ...)), sequences)
            results = self.body.expand(expansion, [*fixed, *carry, *row])
            carry = results[: self.carried]
            rows.append(results[self.carried :])
        return [*carry, *map(_stacked, zip(*rows[::direction], strict=True))]

    @property
    def expanded_size(self) -> float:
        return self.length * self.body.expanded_size if self.length else math.inf

    def describe(self) -> str:
        return f"scan {self.length} times"

    def operands(self, contents: Contents) -> tuple[list[Any], list[Any], list[Any]]:
        """The fixed arrays, the first carry, and the sequences."""
        values, stop = [contents[register] for register in self.reads], self.fixed + self.carried
        return values[: self.fixed], values[self.fixed : stop], values[stop:]


def _stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], Forms):
        return Forms.joined([row.reshape(1, *row.shape) for row in rows], 0)
    return (np if isinstance(rows[0].dtype, np.dtype) else jnp).stack(rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class While(Instruction):
    """Runs a plan while a clear test holds. It reads `fixed` arrays, and then the carry."""

    test: Plan
    body: Plan
    fixed: int

    @property
    def plans(self) -> Sequence[Plan]:
        return [self.test, self.body]

    def price(self, setting: Setting) -> Price:
        return (self.test.price + self.body.price).repeated(None)

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        fixed, carry = self.operands(contents)

        def goes_on(state: list[Any]) -> jax.Array:
            return jnp.asarray(self.test.trace(evaluator, [*fixed, *state])[0])

        def advance(state: list[Any]) -> list[Any]:
            after = self.body.trace(evaluator, [*fixed, *state])
            return self.advanced(goes_on(state), after, state) if self.is_mapped else after

        return lax.while_loop(lambda state: goes_on(state).any(), advance, carry)

    @property
    def is_mapped(self) -> bool:
        """Whether each element has its own test, as under `vmap`."""
        return bool(self.test.outputs[0].shape)

    def operands(self, contents: Contents) -> tuple[list[Any], list[Any]]:
        """The fixed arrays, and the first carry."""
        values = [contents[register] for register in self.reads]
        return values[: self.fixed], values[self.fixed :]

    def advanced(self, active: jax.Array, after: list[Any], before: list[Any]) -> list[Any]:
        """The carry after a turn of a mapped loop, in which the elements that are done wait."""
        return jax.tree.map(functools.partial(_where, active), after, before)

    def describe(self) -> str:
        return "while"


def _where(active: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)


@dataclass(frozen=True, eq=False, kw_only=True)
class Switch(Instruction):
    """Runs one of several plans. It reads a clear index, and then their operands."""

    branches: tuple[Plan, ...]

    @property
    def plans(self) -> Sequence[Plan]:
        return self.branches

    def price(self, setting: Setting) -> Price:
        return Price.slowest([branch.price for branch in self.branches])

    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        index, *operands = (contents[register] for register in self.reads)
        calls = [functools.partial(branch.trace, evaluator) for branch in self.branches]
        return lax.switch(index, calls, operands)

    def expand(self, expansion: Expansion, contents: Contents) -> Sequence[Any]:
        index, *operands = (contents[register] for register in self.reads)
        return self.branch(index).expand(expansion, operands)

    def branch(self, index: Any) -> Plan:
        """The plan for a known index, which is clamped."""
        return self.branches[min(max(int(index), 0), len(self.branches) - 1)]

    @property
    def expanded_size(self) -> float:
        return max(branch.expanded_size for branch in self.branches)

    def describe(self) -> str:
        return "switch"

"""What the layers above hand to the planner."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from jaxfhe._jax import compiled
from jaxfhe.circuit.graph.nodes import Graph, Setting
from jaxfhe.circuit.operands import ArrayType, Operand
from jaxfhe.circuit.plan.footprints import Budget
from jaxfhe.circuit.plan.plans import Plan


class Program(abc.ABC):
    """A computation on encrypted arrays. It is a cache key: immutable, and free of tracers."""

    x64: bool = False
    """Whether it is built and run in 64-bit mode."""

    owner: compiled.Owner = None
    """What is planned and compiled for the program is dropped when this owner dies."""

    @abc.abstractmethod
    def result_types(self, operands: Sequence[ArrayType]) -> Sequence[ArrayType]:
        """The types of the results, found without building anything."""

    @abc.abstractmethod
    def build(self, graph: Graph, operands: Sequence[Any]) -> Sequence[Any]:
        """Adds the computation to a graph, inside a JAX trace. `"auto"` tries it up to three times.

        An encrypted operand or result is a `BlockArray`, and a result's digits must be clean. An
        operand that was sent wide is a `Sent`. A clear operand is a tracer, or a `Clear` that holds
        one.
        """

    def fitted(self, whole: Plan, operands: Sequence[ArrayType], budget: Budget) -> Plan | None:
        """A plan within the budget, if one is found. `whole` is the plan without tiles."""
        return None

    def obstacle(self, operands: Sequence[ArrayType], setting: Setting) -> str:
        """For an error, the user's line and the step that keep `fitted` from finding a plan."""
        return ""

    def batched(
        self, operands: Sequence[Operand], mapped: Sequence[bool]
    ) -> tuple[Program, Sequence[Operand]]:
        """For operands of which some have a new first axis, a call whose results all have it.

        `vmap` needs this of every program that users can call, which a loop's body is not.
        """
        raise NotImplementedError(f"A {type(self).__name__} cannot be mapped.")


_types: compiled.Recent[Sequence[ArrayType]] = compiled.Recent(4 * compiled.MOST_PROGRAMS)


def result_types(program: Program, operands: tuple[ArrayType, ...]) -> Sequence[ArrayType]:
    """`program.result_types`, remembered for the next call."""
    return _types.get((program, operands), lambda: program.result_types(operands), program.owner)

"""Turning steps into a circuit, by one rule for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfhe import radix
from jaxfhe.circuit import CircuitError, Graph, current_line
from jaxfhe.lifting import clear_steps, steps
from jaxfhe.lifting.registry import FLOAT_RULES, RULES
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tabulation import Tabulator
from jaxfhe.lifting.values import ClearValue, Value, numpy_type
from jaxfhe.radix import Integer

ANNOTATIONS = frozenset(
    """copy dce_sink device_put layout_constraint name optimization_barrier pvary relayout reshard
    sharding_constraint stage stop_gradient with_memory_space_constraint""".split()  # noqa: SIM905
)
"""The primitives that return their operands. A circuit places its own data."""

CONTROL_FLOW = frozenset(["cond", "scan", "while"])


class Interpreter:
    """Adds the steps of bodies to one circuit's graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants: dict[Variable, ClearValue] = {}
        self._origins: dict[Integer, tuple[Step, Sequence[Value]]] = {}
        self.tables = Tabulator(self.origin)

    def run(self, body: Body, inputs: Sequence[Value | None]) -> list[Any]:
        """The outputs of a body. An input that it does not read may be None."""
        last_reads = body.last_reads
        known = {v: value for v, value in zip(body.inputs, inputs, strict=True) if v in last_reads}

        def read(variable: Variable) -> Any:
            return known[variable] if variable.constant is None else self._constant(variable)

        for index, step in enumerate(body.steps):
            operands = list(map(read, step.inputs))
            for variable in step.inputs:
                if last_reads[variable] == index:
                    known.pop(variable, None)
            results = zip(step.outputs, self._apply_in_line(step, operands), strict=True)
            known.update((v, value) for v, value in results if v in last_reads)
        return [variable and read(variable) for variable in body.outputs]

    def call(self, function: Callable[..., Any], *operands: Value) -> list[Any]:
        """The results of a JAX function, with which a rule can build on other rules."""
        avals = [jax.core.ShapedArray(x.shape, numpy_type(x)) for x in operands]
        return self.run(steps.trace(function, avals), operands)

    def origin(self, value: Value, *names: str) -> tuple[Step, Sequence[Value]] | None:
        """The step that made an encrypted value and its operands, if it has one of these names."""
        found = self._origins.get(value) if isinstance(value, Integer) else None
        return found if found and found[0].name in names else None

    def _constant(self, variable: Variable) -> ClearValue:
        if variable not in self._constants:
            self._constants[variable] = clear_steps.constant(variable)
        return self._constants[variable]

    def _apply_in_line(self, step: Step, operands: list[Any]) -> Sequence[Value | None]:
        """The steps that a rule makes for itself belong to the line of the user's step."""
        outer = current_line.get()
        before = current_line.set(step if outer is None or outer.name in CONTROL_FLOW else outer)
        try:
            return self._apply(step, operands)
        finally:
            current_line.reset(before)

    def _apply(self, step: Step, operands: list[Any]) -> Sequence[Value | None]:
        if step.name in ANNOTATIONS:
            return operands[: len(step.outputs)]
        if step.name in CONTROL_FLOW:
            return RULES[step.name].function(self, step, *operands)
        if all(isinstance(operand, ClearValue) for operand in operands):
            return clear_steps.evaluate(step, operands)
        if not any(variable.aval.size for variable in step.outputs):
            return [ClearValue(np.zeros(v.aval.shape, v.aval.dtype)) for v in step.outputs]
        function = FLOAT_RULES[step.name] if step.has_floats else RULES[step.name].function
        made = function(self, step, *operands)
        results = made if isinstance(made, list) else [made]
        results = [_typed(step, value, v.aval) for value, v in zip(results, step.outputs)]
        if isinstance(results[0], Integer):
            self._remember(results[0], step, operands)
        return results

    def _remember(self, result: Integer, step: Step, operands: Sequence[Value]) -> None:
        """Notes a step as a value's origin, unless its rule handed back what another step made.

        That other step may be an earlier one, or one in the rule's own `call`. Of those, one on
        floats says best what was computed, and one on the integers that stand for them does not.
        """
        is_new = all(result.serial > x.serial for x in operands if isinstance(x, Integer))
        inner = self._origins.get(result)
        if is_new and not (inner and inner[0].has_floats):
            self._origins[result] = step, operands


def _typed(step: Step, value: Value, aval: Any) -> Value:
    """A rule's result at its full shape; in the clear if its range leaves it only one value."""
    if isinstance(value, ClearValue):
        return value
    if value.dtype.name != aval.dtype.name:
        raise CircuitError(f"The rule for {step.name} gave {value.dtype}, not {aval.dtype}.")
    if value.low == value.high:
        number = np.asarray(
            value.low, f"u{aval.dtype.itemsize}" if value.dtype.is_float else aval.dtype
        )
        return ClearValue(np.broadcast_to(number.view(aval.dtype), aval.shape))
    return value if value.shape == aval.shape else radix.broadcast_to(value, aval.shape)

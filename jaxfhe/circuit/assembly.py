"""Putting a plan together from other plans, which run one after another."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxfhe.circuit.graph.nodes import Setting
from jaxfhe.circuit.kinds.columns import Unpack
from jaxfhe.circuit.kinds.control import Call
from jaxfhe.circuit.operands import ArrayType
from jaxfhe.circuit.plan.plans import Instruction, Plan, Register
from jaxfhe.circuit.run.bundles import Stored
from jaxfhe.data.columns import Column


class Assembly:
    """A plan in the making, for operands of some types."""

    def __init__(self, setting: Setting, operands: Sequence[ArrayType]) -> None:
        self.instructions: list[Instruction] = []
        self._setting, self._numbers = setting, itertools.count()
        self._constants: dict[Register, Any] = {}
        self.inputs = tuple(map(self.register, operands))

    def register(self, array: ArrayType) -> Register:
        """A new register for an array of this type."""
        return register_for(array, next(self._numbers))

    def constant(self, array: Any) -> Register:
        """A new register that holds a clear array."""
        self._constants[register := Register(next(self._numbers), array.shape)] = array
        return register

    def call(self, plan: Plan, operands: Sequence[Register]) -> tuple[Register, ...]:
        """Appends a run of a plan, and gives the registers of its results."""
        writes = tuple(dataclasses.replace(r, number=next(self._numbers)) for r in plan.outputs)
        self.instructions.append(Call(reads=tuple(operands), writes=writes, plan=plan))
        return writes

    def run(
        self,
        instruction: Callable[..., Instruction],
        operands: Sequence[Register],
        results: Sequence[ArrayType],
    ) -> tuple[Register, ...]:
        """Appends a run of a plan that is one instruction, made from its `reads` and `writes`."""
        reads = tuple(dataclasses.replace(r, number=next(self._numbers)) for r in operands)
        writes = tuple(map(self.register, results))
        own = instruction(reads=reads, writes=writes)
        return self.call(Plan(self._setting, reads, {}, (own,), writes), operands)

    def plan(self, outputs: Sequence[Register]) -> Plan:
        """The finished plan."""
        instructions = tuple(self.instructions)
        return Plan(self._setting, self.inputs, self._constants, instructions, tuple(outputs))


def register_for(array: ArrayType, number: int = -1) -> Register:
    """A register that holds a whole array, as it is at the edge of a plan."""
    if array.kind != "encrypted":
        return Register(number, array.shape)
    return Register(number, array.shape, Column if array.form else Stored, array.blocks_shape[-1])


def with_unpacking(
    planner: Callable[[tuple[ArrayType, ...]], Plan], operands: Sequence[ArrayType]
) -> Plan:
    """A plan for operands that may be columns, given a planner for those that are not."""
    plain = tuple(dataclasses.replace(x, form=None) if x.form else x for x in operands)
    plan = planner(plain)
    if not any(each.form for each in operands):
        return plan
    assembly = Assembly(plan.setting, operands)
    read = {*plan.outputs, *(register for each in plan.instructions for register in each.reads)}
    registers = list(assembly.inputs)
    for index, (given, own) in enumerate(zip(operands, plan.inputs, strict=True)):
        if given.form and own in read:
            column, registers[index] = registers[index], assembly.register(plain[index])
            assembly.instructions.append(
                Unpack.of(column, given.form, registers[index], plan.setting)
            )
    return assembly.plan(assembly.call(plan, registers))

"""Regions: the bodies of loops and branches, each planned once as a program of its own.

Values enter and leave a region as whole arrays. A `Slot` carries across what the interpreter knew
about each, such as its range.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfhe import circuit, radix
from jaxfhe._jax.primitives import untyped
from jaxfhe.circuit import ArrayType, Graph, Plan, Program, Sizes
from jaxfhe.circuit.assembly import register_for
from jaxfhe.data.dtypes import DType, any_dtype
from jaxfhe.lifting.interpreter import Interpreter
from jaxfhe.lifting.values import (
    ClearValue,
    Shape,
    Value,
    bounds_of_width,
    integer,
    narrowest,
    opened,
)

Values = Sequence[Value | None]
Function = Callable[[Interpreter, list[Any]], Values]
"""Plans a region. It must close over no value of the circuit around it."""


@dataclass(frozen=True, eq=False)
class Slot:
    """How one value crosses the edge of a region.

    Attributes:
        dtype: A `DType` if the value is encrypted, and a JAX type if it is clear.
        bounds: The range of its elements, if narrower than the type's.
        known: The value itself, if it is known while planning and so need not cross.
        crossing: The type in which it crosses, if something outside has decided that.
    """

    shape: Shape
    dtype: Any
    bounds: tuple[int, int] | None = None
    known: np.ndarray | None = None
    crossing: ArrayType | None = None

    @staticmethod
    def of(value: Value) -> Slot:
        if isinstance(value, ClearValue):
            known = value.array if value.is_known else None
            return Slot(value.shape, value.array.dtype, value.bounds, known)
        return Slot(value.shape, value.dtype, (value.low, value.high))

    @staticmethod
    def for_any(aval: Any, is_secret: bool) -> Slot:
        """The slot for any value of a type."""
        return Slot(aval.shape, any_dtype(aval.dtype) if is_secret else aval.dtype)

    @staticmethod
    def for_operand(given: ArrayType, variable: Any) -> Slot:
        """The slot of an operand or result of a whole program, whose type may be a narrower one."""
        slot = Slot.for_any(variable.aval, given.kind == "encrypted")
        bounds = None if given.kind == "array" else bounds_of_width(given.dtype)
        plain = dataclasses.replace(given, aval=untyped(given.aval))
        return dataclasses.replace(slot, bounds=bounds, crossing=plain)

    def resized(self, shape: Shape) -> Slot:
        """The slot of an array of the same elements in another shape."""
        crossing = self.crossing and dataclasses.replace(
            self.crossing, aval=jax.core.ShapedArray(shape, self.crossing.aval.dtype)
        )
        return dataclasses.replace(self, shape=shape, crossing=crossing)

    @property
    def is_secret(self) -> bool:
        return isinstance(self.dtype, DType)

    @property
    def type(self) -> ArrayType:
        """What crosses: of an encrypted value, only the digits that its range needs."""
        if self.crossing:
            return self.crossing
        if not self.is_secret:
            return ArrayType("array", self.dtype, jax.core.ShapedArray(self.shape, self.dtype))
        is_narrow = self.bounds and not self.dtype.is_bool
        dtype = narrowest(*self.bounds) if self.bounds and is_narrow else self.dtype
        return ArrayType("encrypted", dtype, jax.core.ShapedArray(self.shape, np.uint32))


Slots = Sequence[Slot | None]
"""None stands for a value that nothing needs."""


def _crosses(slot: Slot | None) -> bool:
    return slot is not None and slot.known is None


def types_of(slots: Slots) -> list[ArrayType]:
    """The types of the arrays that cross."""
    return [slot.type for slot in slots if slot and _crosses(slot)]


def bytes_of(slots: Slots, sizes: Sizes) -> int:
    """How much of one device's memory those arrays take."""
    return sum(register_for(each).share(sizes) for each in types_of(slots))


def pack(values: Values, slots: Slots) -> list[Any]:
    """Those of the values that cross, as arrays."""
    pairs: list[Any] = [pair for pair in zip(values, slots, strict=True) if _crosses(pair[1])]
    secrets = [radix.cast(integer(x), slot.type.dtype) for x, slot in pairs if slot.is_secret]
    written = iter(radix.write(secrets))
    return [next(written) if slot.is_secret else x.compact for x, slot in pairs]


def unpack(arrays: Sequence[Any], slots: Slots) -> list[Any]:
    """The inverse of `pack`. The arrays may have a leading axis that the slots lack."""
    given = iter(arrays)

    def value(slot: Slot) -> Value:
        if not slot.is_secret:
            array = opened(next(given), slot.dtype) if slot.known is None else slot.known
            return ClearValue(array, slot.bounds)
        read = radix.cast(radix.read(next(given)), slot.dtype)
        return radix.within(read, *slot.bounds) if slot.bounds else read

    return [slot and value(slot) for slot in slots]


@dataclass(frozen=True, eq=False)
class Region(Program):
    """A function of values as a program."""

    function: Function
    inputs: Slots
    outputs: Slots
    x64: bool = dataclasses.field(default_factory=lambda: bool(jax.enable_x64.value))

    def plan(self, outer: Graph) -> Plan:
        """Its plan, for the key and the devices of the circuit around it."""
        plan = circuit.quickest(self, types_of(self.inputs), outer.setting)
        outer.misses_precision |= plan.price_if_precise is not None
        return plan

    def result_types(self, operands: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return types_of(self.outputs)

    def build(self, graph: Graph, operands: Sequence[Any]) -> Sequence[Any]:
        return pack(self.function(Interpreter(graph), unpack(operands, self.inputs)), self.outputs)


def slots_of(values: Values) -> list[Slot | None]:
    return [None if value is None else Slot.of(value) for value in values]


def scan(
    interpreter: Interpreter,
    function: Function,
    fixed: Values,
    carry: Values,
    sequences: Values,
    outputs: Slots,
    *,
    length: int,
    reverse: bool = False,
) -> list[Any]:
    """`lax.scan` on values.

    Args:
        function: From the fixed values, the carry and a row of each sequence, to the next carry
            and a row of each further result.
        outputs: The slots of its results. Those of the carry must also hold the first carry.

    Returns:
        The last carry, and the further results stacked.
    """
    rows = [
        slot and dataclasses.replace(slot, shape=slot.shape[1:], known=None)
        for slot in slots_of(sequences)
    ]
    fixed_slots, carry_slots = slots_of(fixed), outputs[: len(carry)]
    stacked = [
        slot and dataclasses.replace(slot, shape=(length, *slot.shape))
        for slot in outputs[len(carry) :]
    ]
    results = circuit.scan(
        interpreter.graph,
        Region(function, [*fixed_slots, *carry_slots, *rows], outputs).plan(interpreter.graph),
        pack(fixed, fixed_slots),
        pack(carry, carry_slots),
        pack(sequences, rows),
        types_of([*carry_slots, *stacked]),
        length=length,
        reverse=reverse,
    )
    return unpack(results, outputs)

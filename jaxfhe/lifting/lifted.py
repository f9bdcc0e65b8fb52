"""A traced function as one circuit program."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxfhe import radix
from jaxfhe._jax import compiled
from jaxfhe._jax.primitives import with_core, without_mesh
from jaxfhe.circuit import ArrayType, BlockArray, Budget, Graph, Plan, Program, Sent, Setting
from jaxfhe.data.cleartext import Clear
from jaxfhe.data.dtypes import any_dtype
from jaxfhe.lifting import effects, rules, steps, taint  # noqa: F401 (importing `rules` registers them)
from jaxfhe.lifting.interpreter import Interpreter
from jaxfhe.lifting.regions import Slot
from jaxfhe.lifting.tiling import obstacles
from jaxfhe.lifting.tiling.fitting import Fitter
from jaxfhe.lifting.tiling.moves import with_moves_first
from jaxfhe.lifting.tiling.surveys import surveyed
from jaxfhe.lifting.values import ClearValue, Value, bounds_of_width, integer, opened


@dataclass(frozen=True, eq=False)
class Lifted(Program):
    """The circuit of a `Body`. Two are equal if they have one owner and compute the same.

    Attributes:
        encrypted: For each output, whether it depends on an encrypted input.
        prelude: Clear steps with effects, which run outside the circuit and feed its first inputs.
    """

    body: steps.Body
    encrypted: tuple[bool, ...]
    x64: bool = False
    owner: compiled.Owner = None
    prelude: steps.Body | None = None

    @functools.cached_property
    def _identity(self) -> tuple[int, Hashable]:
        identity = self.owner, self.encrypted, self.x64, self.body.identity
        return hash(identity), identity

    def __hash__(self) -> int:
        return self._identity[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Lifted) and self._identity == other._identity)

    @staticmethod
    def checked(body: steps.Body, given: taint.Taints, x64: bool, owner: int) -> Lifted:
        """The program for inputs of these taints, or an error that says why there is none."""
        secret = tuple(result == taint.Taint.SECRET for result in taint.check(body, given))
        prelude, body = effects.split(body, [each == taint.Taint.SECRET for each in given])
        return Lifted(body, secret, x64, owner, prelude)

    def with_prelude(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Runs the prelude, if there is one, and gives all the operands of the circuit."""
        if not self.prelude:
            return operands
        with jax.enable_x64(self.x64):
            arrays = [opened(x, v.aval.dtype) for x, v in zip(operands, self.prelude.inputs)]
            return [*self.prelude(*arrays), *operands]

    def result_types(self, operands: Sequence[ArrayType]) -> Sequence[ArrayType]:
        avals = [variable.aval for variable in self.body.outputs if variable]
        return [
            ArrayType(
                "encrypted", any_dtype(aval.dtype), with_core(aval, aval.ndim, (), jnp.uint32)
            )
            if is_encrypted
            else ArrayType("array", aval.dtype, aval)
            for aval, is_encrypted in zip(avals, self.encrypted, strict=True)
        ]

    def build(self, graph: Graph, operands: Sequence[Any]) -> Sequence[Any]:
        inputs = [_enter(x, v.aval.dtype) for x, v in zip(operands, self.body.inputs)]
        results = list(zip(Interpreter(graph).run(self.body, inputs), self.encrypted))
        written = iter(radix.write([integer(value) for value, secret in results if secret]))
        return [next(written) if secret else value.compact for value, secret in results]

    def fitted(self, whole: Plan, operands: Sequence[ArrayType], budget: Budget) -> Plan | None:
        inputs = list(map(Slot.for_operand, operands, self.body.inputs))
        outputs = list(map(Slot.for_operand, self.result_types(operands), self.body.outputs))
        with without_mesh(), jax.enable_x64(self.x64), jax.disable_jit(False):

            def attempt(body: steps.Body, untiled: Plan | None) -> Plan | None:
                fitter = Fitter(whole.setting, budget.sizes, budget.streams, budget.is_optional)
                return fitter.plan(body, inputs, outputs, budget.room, untiled, is_call=True)

            if (found := attempt(self.body, whole)) or budget.is_optional:
                return found
            other = with_moves_first(self.body, inputs)
            return None if other is self.body else attempt(other, None)

    def obstacle(self, operands: Sequence[ArrayType], setting: Setting) -> str:
        inputs = list(map(Slot.for_operand, operands, self.body.inputs))
        with without_mesh(), jax.enable_x64(self.x64), jax.disable_jit(False):
            return obstacles.obstacle(surveyed(self.body, inputs, setting))

    def batched(
        self, operands: Sequence[Any], mapped: Sequence[bool]
    ) -> tuple[Program, Sequence[Any]]:
        """The circuit of `jax.vmap` of the clear function, so that a batch costs what it would."""
        avals = tuple(
            ArrayType.of(operand).aval.update(
                dtype=v.aval.dtype, weak_type=v.aval.weak_type, manual_axis_type=v.aval.mat
            )
            for operand, v in zip(operands, self.body.inputs, strict=True)
        )
        axes = tuple(0 if is_mapped else None for is_mapped in mapped)

        def trace() -> Lifted:
            with jax.enable_x64(self.x64):
                body = steps.trace(jax.vmap(self.body, axes), avals)
            return Lifted(body, self.encrypted, self.x64, self.owner)

        return _batches.get((self, avals, axes), trace, self.owner), operands


_batches: compiled.Recent[Lifted] = compiled.Recent(compiled.MOST_PROGRAMS)


def _enter(operand: Any, dtype: Any) -> Value:
    if isinstance(operand, BlockArray | Sent):
        return radix.cast(radix.read(operand), any_dtype(dtype))
    bounds = bounds_of_width(operand.dtype) if isinstance(operand, Clear) else None
    return ClearValue(opened(operand, dtype), bounds)

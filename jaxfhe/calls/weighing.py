"""The memory of any JAX code that calls jaxfhe, read from its jaxpr.

XLA merges ordinary operations, and stores few of their results. So an array counts here only if a
circuit or a loop reads or writes it, or if the code takes or gives it. It counts from where it is
made until the last such array that follows from it is made.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfhe._jax.equations import variables
from jaxfhe._jax.primitives import Target
from jaxfhe._jax.rowwise import rowwise_p
from jaxfhe.calls.dispatch import program_p
from jaxfhe.calls.pricing import fitted_of, inner_jaxprs, target_within
from jaxfhe.circuit import Sizes
from jaxfhe.circuit.graph.nodes import device_share
from jaxfhe.data import opaque
from jaxfhe.data.ciphertexts import Encrypted
from jaxfhe.data.columns import Column
from jaxfhe.data.lists import CompactList
from jaxfhe.data.packed import PackedArray


class Edges(NamedTuple):
    """The arrays and ciphertexts that some code takes and gives, without their values."""

    arguments: Sequence[Any]
    results: Sequence[Any]

    @staticmethod
    def stand_ins(tree: Any) -> list[Any]:
        """Those of a tree."""
        leaves = jax.tree.leaves(tree, opaque.is_ciphertext)
        kinds = jax.Array, jax.ShapeDtypeStruct, np.ndarray
        arrays = [x for x in leaves if isinstance(x, kinds) or opaque.is_ciphertext(x)]
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)

    @property
    def has_packed(self) -> bool:
        return any(isinstance(x, PackedArray) for x in (*self.arguments, *self.results))


@dataclass(frozen=True)
class Scale:
    """Weighs arrays as real keys would have them, on one device."""

    sizes: Sizes
    is_simulation: bool

    def peak_bytes(self, jaxpr: Any, target: Target, edges: Edges) -> int:
        """The most memory that a jaxpr's arrays take, with its arguments."""
        arguments, results = (sum(map(self._of_edge, side)) for side in edges)
        return arguments + max(self._walk(jaxpr, target)[0], results)

    def _of_edge(self, x: Any) -> int:
        if isinstance(x, PackedArray):
            return x.size * Column.element_bytes(x.dtype.blocks, 0)
        if isinstance(x, CompactList):
            each = (math.prod(s) * Column.element_bytes(t.blocks, 0) for s, t in x._layout.items)
            return math.prod(x._senders) * sum(each)
        if isinstance(x, Encrypted):
            words = math.prod(x._words.shape[x.ndim :]) * (self.sizes.words if x._simulated else 1)
            return self.sizes.rows(x.shape) * 4 * (words + 2)
        return x.size * x.dtype.itemsize

    def _of_array(self, aval: Any, target: Target, core: tuple[int, ...] = (1, 2)) -> int:
        """A simulated block is told by its shape, which ends with `core`."""
        if not hasattr(aval, "shape"):
            return 0
        is_block = aval.dtype == np.uint32 and aval.ndim > len(core)
        is_block &= self.is_simulation and aval.shape[-len(core) :] == core
        size = device_share(aval.size, target.devices)
        return size * aval.dtype.itemsize * (self.sizes.words if is_block else 1)

    def _walk(self, jaxpr: Any, target: Target) -> tuple[int, list[int]]:
        """The most memory that a jaxpr takes beside its operands, and the size of each result."""
        jaxpr, extra = getattr(jaxpr, "jaxpr", jaxpr), {}
        sizes: dict[Any, int] = {}
        for index, equation in enumerate(jaxpr.eqns):
            if found := self._of_equation(equation, target):
                extra[index], read, written = found
                for variable, size in zip(equation.invars, read):
                    sizes.update((v, size) for v in variables([variable]) if v not in sizes)
                sizes.update(zip(equation.outvars, written, strict=True))
        for variable in variables(jaxpr.outvars):
            sizes.setdefault(variable, self._of_array(variable.aval, target))

        ends = dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
        for index, equation in reversed(list(enumerate(jaxpr.eqns))):
            merged = [v for v in equation.outvars if v not in sizes and index not in extra]
            end = max([index, *(ends.get(v, index) for v in merged)])
            ends.update((v, max(end, ends.get(v, 0))) for v in variables(equation.invars))
        held, peak, freed = 0, 0, Counter[int]()
        for index, equation in enumerate(jaxpr.eqns):
            made = {v: sizes.get(v, 0) for v in equation.outvars}
            peak = max(peak, held + max(extra.get(index, 0), sum(made.values())))
            for variable, size in made.items():
                freed[ends.get(variable, index)] += size
            held += sum(made.values()) - freed[index]
        return peak, [sum(sizes[v] for v in variables([atom])) for atom in jaxpr.outvars]

    def _of_equation(self, equation: Any, target: Target) -> tuple[int, Any, Any] | None:
        """What it adds while it runs, and the sizes of its operands and of its results.

        It is None for an ordinary operation.
        """
        read = [self._of_array(x.aval, target) for x in equation.invars]
        if equation.primitive is program_p:
            found, copies = fitted_of(equation, target)
            written = []
            for register in found.plan.outputs:  # An encrypted array has blocks, and then tags.
                written += [copies * register.share(found.sizes)] + [0] * bool(register.encoding)
            return copies * found.plan.peak_bytes(found.sizes, is_call=True), read, written
        if equation.primitive is rowwise_p:
            task, avals = equation.params["task"], [x.aval for x in equation.invars]
            written = [self._of_array(v.aval, target, (1,)) for v in equation.outvars]
            rows = sum(map(self.sizes.rows, task.batch_shapes(avals))) if task.work else 0
            return sum(written) + self.sizes.row_wise_bytes(rows), [], written
        if not _has_circuits(equation):
            return None
        walks = [self._walk(x, target_within(equation, target)) for x in inner_jaxprs(equation)]
        peak, written = max(walks)
        if equation.primitive.name in ("scan", "while"):
            written = [self._of_array(v.aval, target) for v in equation.outvars]
            peak += sum(written)
        return peak, read, written


def _has_circuits(equation: Any) -> bool:
    inner = (each for jaxpr in inner_jaxprs(equation) for each in jaxpr.eqns)
    return equation.primitive in (program_p, rowwise_p) or any(map(_has_circuits, inner))


def keeps_limits(jaxpr: Any, target: Target) -> bool:
    """Whether every lifted function in a jaxpr stays within its own `memory_bytes`."""
    for equation in jaxpr.eqns:
        if equation.primitive is program_p:
            found, copies = fitted_of(equation, target)
            if found.limit and found.peak_bytes(copies) > found.allowed:
                return False
        within = target_within(equation, target)
        if not all(keeps_limits(inner, within) for inner in inner_jaxprs(equation)):
            return False
    return True

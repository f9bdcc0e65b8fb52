"""Running a call at once, outside `jit`, on the machine that plays tapes.

This compiles nothing for the circuit, so a new program, constant or batch size starts quickly. It
serves keys and arrays that are on one device. A call that it does not take is compiled whole.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfhe._jax import compiled, runtime
from jaxfhe.circuit import ArrayType, Operand, Plan, Program, Setting, plan_of, result_types
from jaxfhe.circuit.run.bundles import Stored
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.circuit.tape.machine import Machine
from jaxfhe.circuit.tape.netlists import Expansion, Netlist
from jaxfhe.circuit.tape.tapes import Tape
from jaxfhe.data.array import EncryptedArray
from jaxfhe.keys.placement import default_device

# Clear operands are read and hashed on every call, which would be slow for more bytes than this.
_MOST_CLEAR_BYTES = 1 << 24

# The most memory that netlists, and that tapes, are kept in for later calls.
_KEPT_BYTES = 1 << 28

_netlists: compiled.Recent[Netlist] = compiled.Recent(4 * compiled.MOST_PROGRAMS, _KEPT_BYTES)
_tapes: compiled.Recent[Tape] = compiled.Recent(compiled.MOST_PROGRAMS, _KEPT_BYTES)


class Player:
    """A machine, with what it takes to go from users' arrays to its tapes and back.

    Attributes:
        limit: The largest `Plan.expanded_size` that is worth playing.
    """

    def __init__(self, evaluator: Evaluator, device: Any, is_committed: bool) -> None:
        self.machine = Machine(evaluator, device)
        self.setting: Setting = evaluator.setting()
        self.limit = evaluator.key.backend.longest_tape
        self._words, self._device, self._is_committed = evaluator.key.words, device, is_committed

    @staticmethod
    def of(evaluator: Evaluator, operands: Sequence[Operand]) -> Player | None:
        """The player for a key and operands that hold no tracer, if all are on one device."""
        if evaluator.spread or not evaluator.key.backend.tape_widths():
            return None
        arrays = [x for x in jax.tree.leaves((evaluator, operands)) if isinstance(x, jax.Array)]
        shardings = {array.sharding for array in arrays}
        if len(shardings) != 1 or len((sharding := shardings.pop()).device_set) != 1:
            return None
        (device,) = sharding.device_set
        plain = jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
        if sharding != plain:
            return None  # It is on a mesh of one device, which results must keep.
        is_committed = any(array.committed for array in arrays)
        if not is_committed and device != default_device():
            return None  # JAX would move the work to its default device.
        if not jax.sharding.get_abstract_mesh().empty or not evaluator.key.backend.runs_on(device):
            return None
        return Player(evaluator, device, is_committed)

    def run(self, program: Program, operands: Sequence[Operand]) -> list[Operand] | None:
        """The results of a call; None if it is better compiled whole."""
        types = tuple(map(ArrayType.of, operands))
        results = result_types(program, types)
        # Only a compiled program can give a weakly typed array.
        if not self.can_take([*types, *results]) or any(
            each.kind == "array" and each.aval.weak_type for each in results
        ):
            return None
        # Planning costs about as much as compiling for a new shape, so they go side by side.
        self.prepare([*types, *results], lambda: plan_of(program, types, self.setting))
        plan = plan_of(program, types, self.setting)
        if plan.expanded_size > self.limit:
            return None
        netlist = self.netlist(program, plan, operands)
        encrypted = [x for x in operands if isinstance(x, EncryptedArray)]
        # The tape's key must not keep the netlist and its clear results past `_netlists`'s limit.
        played = self.play(weakref.ref(netlist), lambda: netlist, encrypted, results, program.owner)
        if played is None:
            return None
        arrays = iter(played)
        return [
            next(arrays) if each.kind == "encrypted" else self._clear_result(program, output)
            for each, output in zip(results, netlist.outputs, strict=True)
        ]

    def can_take(self, types: Sequence[ArrayType]) -> bool:
        """Whether tapes can be played for operands and results of these types."""
        clear_bytes = 0
        for each in types:
            if each.scale:
                return False
            if each.kind != "encrypted":
                (aval,) = each.leaves(0)
                if not isinstance(aval.dtype, np.dtype):  # a random key
                    return False
                clear_bytes += aval.size * aval.dtype.itemsize
        sizes = [each.aval.size * each.dtype.blocks for each in types if each.kind == "encrypted"]
        return clear_bytes <= _MOST_CLEAR_BYTES and all(sizes) and sum(sizes) <= self.limit

    def prepare(self, types: Sequence[ArrayType], meanwhile: Any = lambda: None) -> None:
        """Compiles what the machine needs for arrays of these types."""
        self.machine.prepare({t.blocks_shape for t in types if t.kind == "encrypted"}, meanwhile)

    def netlist(self, program: Program, plan: Plan, operands: Sequence[Any]) -> Netlist:
        """What a plan comes to for these clear operands. The encrypted ones are not read."""
        clear = {
            register: _on_host(operand)
            for register, operand in zip(plan.inputs, operands, strict=True)
            if register.encoding is None
        }

        def expand() -> Netlist:
            shapes = [(*each.shape, each.blocks) for each in plan.inputs if each.encoding]
            expansion = Expansion(
                shapes, self.machine.widths[-1], self.machine.live_blocks, program.owner
            )
            forms = iter(expansion.operands)
            # A clear result may be a view of an operand, and the netlist outlives the call.
            contents = [next(forms) if r.encoding else clear[r].copy() for r in plan.inputs]
            with jax.enable_x64(program.x64), jax.default_device(self._device):
                return expansion.finish(plan.expand(expansion, contents))

        digests = map(digest, clear.values())
        return _netlists.get((plan, self.machine.identity, *digests), expand, program.owner)

    def play(
        self,
        key: Hashable,
        netlist: Callable[[], Netlist],
        operands: Sequence[EncryptedArray],
        results: Sequence[ArrayType],
        owner: compiled.Owner = None,
    ) -> list[Any] | None:
        """The encrypted results of `netlist()`, which `key` names; None if they lack room."""
        machine = self.machine
        tape = _tapes.get((key, machine.identity), lambda: machine.record(netlist()), owner)
        results = [each for each in results if each.kind == "encrypted"]
        blocks = sum(each.aval.size * each.dtype.blocks for each in results)
        if not machine.has_room(tape, Stored.element_bytes(blocks, self._words)):
            return None
        stored = [Stored(*map(compiled.own_copy, (x._blocks, x._tag))) for x in operands]
        with jax.disable_jit(False):  # JAX would refuse to call what was compiled ahead of time.
            saved = machine.play(tape, stored)
        if self._is_committed:
            saved = jax.device_put(saved, self._device)
        return [
            EncryptedArray(x.blocks, x.tag, t.dtype) for x, t in zip(saved, results, strict=True)
        ]

    def _clear_result(self, program: Program, values: np.ndarray) -> jax.Array:
        with jax.enable_x64(program.x64):
            return jax.device_put(np.array(values), self._device if self._is_committed else None)


def digest(operand: Any) -> bytes:
    """Tells the values of a clear operand from any others of its type."""
    return hashlib.sha256(_on_host(operand).tobytes()).digest()


def _on_host(operand: Any) -> np.ndarray:
    return runtime.fetch(jax.tree.leaves(operand)[0])

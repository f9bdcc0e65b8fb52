"""The limit on a call's memory, and the plan that stays under it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfhe._jax import compiled
from jaxfhe._jax.primitives import Target
from jaxfhe.backends import memory
from jaxfhe.circuit import ArrayType, Budget, Plan, Program, Setting, Sizes, plan_of
from jaxfhe.circuit.assembly import with_unpacking
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.data.columns import Column, Packed
from jaxfhe.errors import OutOfMemoryError, warn
from jaxfhe.keys import ServerKey, parts
from jaxfhe.keys.parts.compression import COMPRESSION
from jaxfhe.params import Parameters

# A plan's working memory is an estimate. Tiles are sized to leave this share of their room free.
_MARGIN = 0.15

# What is tried in turn, if a plan does not fit: the evaluator's thrift, and the margin. Short
# launches leave a device partly idle, but shrink what no tile can, such as a sort.
_ATTEMPTS = (1, _MARGIN), (8, _MARGIN), (32, 0.0)

# The most that tiles may multiply the bootstraps by: of a program that needs them, without a
# warning; and of one that fits without them.
_PROMISED, _UNNOTICED = 1.1, 1.05

# If no plan fits, so many more searches look for the smallest, to within this share.
_MOST_SEARCHES, _NEARLY = 4, 0.85


@dataclass(frozen=True)
class Limit:
    """What a lifted function was asked to keep to.

    Attributes:
        memory_bytes: None for all that the device has.
        key_bytes: The part of that which the server key takes.
        has_columns: Whether the call takes stored data.
    """

    memory_bytes: int | None
    progress: bool
    key_bytes: int = 0
    has_columns: bool = False

    @staticmethod
    def asked(memory_bytes: Any, progress: Any) -> Limit:
        """The limit for these arguments of `lift`."""
        if memory_bytes is not None:
            if isinstance(memory_bytes, bool) or not isinstance(memory_bytes, numbers.Real):
                raise TypeError(
                    f"memory_bytes must be a number, such as 16 * 2**30, but is {memory_bytes!r}."
                )
            if not 1 <= float(memory_bytes) < np.inf:
                raise ValueError(f"memory_bytes must be positive and finite, not {memory_bytes}.")
        if not isinstance(progress, bool | np.bool_):
            raise TypeError(f"progress must be True or False, but is {progress!r}.")
        return Limit(memory_bytes and int(memory_bytes), bool(progress))

    def for_call(self, server: ServerKey, operands: Sequence[Any]) -> Limit:
        """The same limit, for a call with this key and these operands."""
        forms = [type(x.form) for x in operands if isinstance(x, Column)]
        return Limit(
            self.memory_bytes, self.progress, key_bytes(server, Packed in forms), any(forms)
        )

    @property
    def streams(self) -> bool:
        """Whether long work is cut into tiles even if it fits."""
        return self.progress or self.has_columns

    @property
    def is_default(self) -> bool:
        """Whether the call may run in any way that the device has room for."""
        return self.memory_bytes is None and not self.streams


def key_bytes(server: ServerKey, uses_compression: bool) -> int:
    """About the memory that the key takes on a device, or that the real one would.

    A simulated key has some parts without being asked. Of those, only what is used counts.
    """
    return _key_bytes(server.params, server._other_names, server._simulated, uses_compression)


@functools.lru_cache(maxsize=64)
def _key_bytes(
    params: Parameters, names: tuple[str, ...], is_simulated: bool, uses_compression: bool
) -> int:
    options = [x for x in parts.options_of(names) if not (is_simulated and x.in_every_simulation)]
    recipes = parts.recipes(params, options + [COMPRESSION] * uses_compression)
    return sum(recipe.device_bytes for recipe in recipes.values())


@dataclass(frozen=True)
class Fitted:
    """A plan, and the memory that it takes on each device with real keys.

    Attributes:
        allowed: The limit on that memory, with the key's.
        obstacle: If the plan is over the limit, what keeps it there.
    """

    plan: Plan
    sizes: Sizes
    limit: Limit | None
    allowed: int = 0
    obstacle: str = ""

    @property
    def operand_bytes(self) -> int:
        return sum(register.share(self.sizes) for register in self.plan.inputs)

    @property
    def result_bytes(self) -> int:
        return sum(register.share(self.sizes) for register in self.plan.outputs)

    def peak_bytes(self, copies: int = 1) -> int:
        """The memory of so many runs at once, with the key's."""
        key = self.limit.key_bytes if self.limit else 0
        return key + copies * (self.operand_bytes + self.plan.peak_bytes(self.sizes, is_call=True))

    def evaluator(self, given: Evaluator) -> Evaluator:
        """The evaluator with which the plan takes no more than `peak_bytes`."""
        return dataclasses.replace(given, thrift=self.sizes.thrift)

    def require(self, evaluator: Evaluator, target: Target, copies: int = 1) -> None:
        """Raises `OutOfMemoryError` unless so many runs of the plan fit at once.

        A limit that the user gave is held against the estimate. The device's own memory is held
        only against what the plan is sure to need, so that no program is refused that might run.
        """
        if self.limit and (self.limit.memory_bytes or not evaluator.key.backend.is_simulation):
            operands, results = copies * self.operand_bytes, copies * self.result_bytes
            held = self.limit.key_bytes + operands
            sizes = (
                f"{self.limit.key_bytes:,} bytes for the key, {operands:,} for the arguments and "
                f"{results:,} for the results"
            )
            asked = self.limit.memory_bytes
            most = f"memory_bytes is {asked:,}" if asked else f"a device has {self.allowed:,}"
            if held + results > self.allowed:
                raise OutOfMemoryError(
                    f"This call needs at least {held + results:,} bytes on each device, but "
                    f"{most}: {sizes}. No tiles can shrink those. {self._advice()}"
                )
            needed = self.peak_bytes(copies)
            if asked and needed > asked:
                cause = (
                    'Under optimize_for("reproducibility") a program is never cut into tiles.'
                    if self.plan.setting.is_reproducible
                    else "That is the smallest plan that was found."
                )
                raise OutOfMemoryError(
                    f"This call needs about {needed:,} bytes on each device, but {most}: {sizes}, "
                    f"and the rest to work in. {cause} Raise the limit, or run the batch in parts."
                    f"\n{self.obstacle}".rstrip()
                )
        memory.refuse_if_too_large(copies * self.plan.least_bytes(evaluator.key.words), target)

    def _advice(self) -> str:
        """What to do when the key, the arguments and the results alone are over the limit."""
        assert self.limit is not None
        more = "Raise the limit" if self.limit.memory_bytes else "Use a larger device"
        if self.limit.key_bytes >= self.allowed:
            return f"The key alone is too large. {more}, or use a key with fewer parts."
        unpacked = (x for x in self.plan.inputs if x.encoding and x.encoding is not Column)
        if 2 * sum(register.share(self.sizes) for register in unpacked) > self.operand_bytes:
            more = "Pass the arguments packed, from jaxfhe.compress or a public key"
        return f"{more}; return less; or run the batch in parts, or sharded over more devices."


_plans: compiled.Recent[Fitted] = compiled.Recent(compiled.MOST_PROGRAMS)


def fitted(
    program: Program,
    types: tuple[ArrayType, ...],
    evaluator: Evaluator,
    limit: Limit | None,
    target: Target,
) -> Fitted:
    """The plan of a call: in tiles if the limit asks for that and they can be found, else whole."""
    setting, sizes = evaluator.setting(target.devices), Sizes.of(evaluator, target.devices)
    if limit is None:
        return Fitted(plan_of(program, types, setting), sizes, None)
    allowed = limit.memory_bytes or memory.capacity(evaluator.key.backend, target.placed)

    key = program, types, setting, sizes, limit, allowed
    return _plans.get(key, lambda: _chosen(*key), program.owner)


def _chosen(
    program: Program,
    types: tuple[ArrayType, ...],
    setting: Setting,
    sizes: Sizes,
    limit: Limit,
    allowed: int,
) -> Fitted:
    plan = with_unpacking(functools.partial(plan_of, program, setting=setting), types)
    whole, bootstraps = Fitted(plan, sizes, limit, allowed), plan.price.bootstraps
    fits, room = whole.peak_bytes() <= allowed, allowed - limit.key_bytes - whole.operand_bytes
    if (fits and limit.is_default) or room <= whole.result_bytes:
        return whole

    def attempt(thrift: int, margin: float, room: int = room) -> Fitted | None:
        own = dataclasses.replace(sizes, thrift=thrift)
        most = room - int(margin * (room - whole.result_bytes))
        if setting.is_reproducible:  # Where tiles begin and end would show in the results' bytes.
            found = plan if plan.peak_bytes(own, is_call=True) <= most else None
        else:
            found = program.fitted(plan, types, Budget(own, most, limit.streams, fits))
        return Fitted(found, own, limit, allowed) if found else None

    if fits:
        found = attempt(*_ATTEMPTS[0])
        return found if found and found.plan.price.bootstraps <= _UNNOTICED * bootstraps else whole
    options = []
    for found in filter(None, itertools.starmap(attempt, _ATTEMPTS)):
        if found.plan.price.bootstraps <= _PROMISED * bootstraps:
            return found
        options.append(found)
    if options:
        best = min(options, key=lambda each: each.plan.price.bootstraps)
    else:  # `require` then says how little would do. With no limit given, the plan is still tried.
        thrift = _ATTEMPTS[-1][0] if limit.memory_bytes else 1
        least = dataclasses.replace(whole, sizes=dataclasses.replace(sizes, thrift=thrift))
        best = _smallest(least, lambda most: attempt(thrift, 0.0, room + most - allowed))
        if best.peak_bytes() > allowed:
            is_named = limit.memory_bytes and not setting.is_reproducible
            obstacle = program.obstacle(types, setting) if is_named else ""
            return dataclasses.replace(best, obstacle=obstacle)
    if best.plan.price.bootstraps > _PROMISED * bootstraps:
        warn(
            f"To stay within {allowed:,} bytes this program takes {best.plan.price.bootstraps:,} "
            f"bootstraps in place of {bootstraps:,}, since its tiles repeat some work or add some. "
            f"Without tiles it would take about {whole.peak_bytes():,} bytes."
        )
    return best


def _smallest(best: Fitted, within: Callable[[int], Fitted | None]) -> Fitted:
    """About the smallest plan, given one that is over its limit, and a search under any other."""
    failed, wanted = best.allowed, int(_NEARLY * best.peak_bytes())
    for _ in range(_MOST_SEARCHES):
        if failed >= int(_NEARLY * best.peak_bytes()):
            break
        if found := within(wanted):
            best = found
        else:
            failed = wanted
        wanted = math.isqrt(failed * best.peak_bytes())
    return best

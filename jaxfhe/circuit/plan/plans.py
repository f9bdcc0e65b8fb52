"""A plan: instructions that read and write registers, in order.

A plan holds NumPy tables and JAX equations, but no tracer, no key and no ciphertext. So it can be
cached, priced and printed, and it serves any key of its setting. This is the plan of
`(x + y)[::-1]` for three bytes each:

    plan(r0: Stored[3]x4, r1: Stored[3]x4)
      r2: Working[3]x4 = 4 levels of 4 rotations (r0, r1)
      r3: Working[3]x4 = move by rev (r2)
      r4: Stored[3]x4 = write (r3)
      return r4
"""

from __future__ import annotations

import abc
import functools
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jaxfhe.circuit.graph.nodes import Setting, Shape
from jaxfhe.circuit.plan.footprints import Given, Sizes
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.run.bundles import Encoding
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.circuit.tape.netlists import Expansion

STEP_SIZE = 512
"""Expanding an instruction, or launching a level, takes the host as long as this many blocks do."""


@dataclass(frozen=True, eq=False)
class Register:
    """A name for one array that a plan holds while it runs. It is written once.

    Attributes:
        encoding: How its blocks lie in memory; None for a clear array.
        blocks: How many blocks each element has.
    """

    number: int
    shape: Shape
    encoding: Encoding | None = None
    blocks: int = 0

    def bytes(self, words: int) -> int:
        """The size of its ciphertexts, if each has this many words."""
        each = self.encoding.element_bytes(self.blocks, words) if self.encoding else 0
        return math.prod(self.shape) * each

    def share(self, sizes: Sizes) -> int:
        """How much of it one device holds, with real keys. A clear value counts as one word."""
        each = self.encoding.element_bytes(self.blocks, sizes.words) if self.encoding else 4
        return sizes.rows(self.shape) * each

    def __repr__(self) -> str:
        if self.encoding is None:
            return f"r{self.number}: clear{list(self.shape)}"
        return f"r{self.number}: {self.encoding.__name__}{list(self.shape)}x{self.blocks}"


Contents = Mapping[Register, Any]
"""What the registers hold at some point of a run."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Instruction(abc.ABC):
    """One step of a plan.

    Attributes:
        is_view: Whether XLA merges it into whatever reads its results, and so never stores those.
    """

    is_view: ClassVar[bool] = False

    reads: tuple[Register, ...]
    writes: tuple[Register, ...]

    @abc.abstractmethod
    def trace(self, evaluator: Evaluator, contents: Contents) -> Sequence[Any]:
        """Computes what it writes, as JAX operations on whole, perhaps sharded, arrays."""

    def expand(self, expansion: Expansion, contents: Contents) -> Sequence[Any]:
        """Computes what it writes as `Forms` and NumPy arrays, and adds its rotations to a netlist.

        This is optional. A kind that defines it also defines `expanded_size`.
        """
        raise NotImplementedError(f"A {type(self).__name__} can only be compiled.")

    @property
    def expanded_size(self) -> float:
        """The host's work in `expand`, in blocks; infinite if the plan has to be compiled."""
        return math.inf

    @property
    def blocks_written(self) -> int:
        return sum(math.prod(register.shape) * register.blocks for register in self.writes)

    @abc.abstractmethod
    def describe(self) -> str:
        """A few words for the printed plan."""

    def price(self, setting: Setting) -> Price:
        """Its bootstraps and their time."""
        return Price()

    def working_bytes(self, sizes: Sizes, given: Given) -> int:
        """The most memory that it adds while it runs, with what it writes."""
        inner = max((plan.peak_bytes(sizes) for plan in self.plans), default=0)
        written = sum(register.share(sizes) for register in self.writes)
        return written + inner + (given.unmade if self.plans else 0)

    @property
    def held_whole(self) -> Iterable[Register]:
        """The registers that must be in memory together. XLA may never store the others."""
        return ()

    @property
    def plans(self) -> Sequence[Plan]:
        """The plans that it runs, as a loop runs its body."""
        return ()


@dataclass(frozen=True, eq=False)
class Plan:
    """A program for operands of fixed types, ready to run.

    Attributes:
        inputs: A register for each operand.
        constants: The clear arrays that were known while planning.
        outputs: A register for each result.
        price_if_precise: What the program would cost with a precise key, if the server key lacks
            one and some part of the program would gain much from it.
        lines: For each instruction, how its work is shared among the lines of the user's code.
    """

    setting: Setting
    inputs: tuple[Register, ...]
    constants: Contents
    instructions: tuple[Instruction, ...]
    outputs: tuple[Register, ...]
    price_if_precise: Price | None = None
    lines: Mapping[Instruction, Mapping[Any, int]] = field(default_factory=dict)

    @functools.cached_property
    def price(self) -> Price:
        """What one run costs."""
        return sum((each.price(self.setting) for each in self.instructions), Price())

    def seconds_by_line(self) -> Counter[Any]:
        """The time of one run, shared out among the `current_line`s of its nodes."""
        total: Any = Counter()
        for each in self.instructions:
            inner = sum((plan.seconds_by_line() for plan in each.plans), Counter[Any]())
            shares = inner or self.lines.get(each) or {None: 1}
            scale = each.price(self.setting).seconds / (sum(shares.values()) or 1)
            total.update({line: scale * share for line, share in shares.items()})
        return +total

    def least_bytes(self, words: int) -> int:
        """A lower bound on the memory that a run takes beside its operands."""
        groups = [self.outputs, *(each.held_whole for each in self.instructions)]
        own = (sum(r.bytes(words) for r in set(group) - set(self.inputs)) for group in groups)
        inner = (plan.least_bytes(words) for each in self.instructions for plan in each.plans)
        return max(*own, *inner, 0)

    def peak_bytes(self, sizes: Sizes, *, is_call: bool = False) -> int:
        """An estimate of the most memory that a run takes on a device, beside its operands.

        Args:
            is_call: Whether it is a whole call's plan. XLA sets aside the memory for a call's
                results before it starts.
        """
        if (sizes, is_call) not in self._peaks:
            returned = {*self.outputs} - {*self.inputs} if is_call else set()
            held = peak = sum(register.share(sizes) for register in returned)
            for instruction, views, spent in self._storing:
                freed, unmade = (sum(r.share(sizes) for r in each) for each in (spent, views))
                held -= sum(r.share(sizes) for r in returned.intersection(instruction.writes))
                peak = max(peak, held + instruction.working_bytes(sizes, Given(freed, unmade)))
                held += sum(register.share(sizes) for register in instruction.writes) - freed
            self._peaks[sizes, is_call] = peak
        return self._peaks[sizes, is_call]

    @functools.cached_property
    def _storing(self) -> list[tuple[Instruction, set[Register], set[Register]]]:
        """Each instruction that is no view, the views that it reads, and the arrays that it frees.

        An array lives for as long as any view of it is read.
        """
        behind: dict[Register, set[Register]] = {}
        storing = []
        for each in self.instructions:
            arrays = set().union(*(behind.get(register, [register]) for register in each.reads))
            if each.is_view:
                behind.update(dict.fromkeys(each.writes, arrays))
            else:
                storing.append((each, behind.keys() & each.reads, arrays))
        needed = {*self.inputs, *self.constants, *self.outputs}
        for _, _, arrays in reversed(storing):
            arrays -= needed
            needed |= arrays
        return storing

    @functools.cached_property
    def _peaks(self) -> dict[tuple[Sizes, bool], int]:
        return {}

    def trace(self, evaluator: Evaluator, operands: Sequence[Any]) -> list[Any]:
        """Runs the plan as JAX operations, on a `Stored` bundle or clear array for each operand."""
        return self.follow(lambda each, contents: each.trace(evaluator, contents), operands)

    def expand(self, expansion: Expansion, operands: Sequence[Any]) -> list[Any]:
        """Expands the plan into a netlist, from `Forms` or a NumPy array for each operand."""
        return self.follow(lambda each, contents: each.expand(expansion, contents), operands)

    @functools.cached_property
    def expanded_size(self) -> float:
        """The host's work in `expand`, in blocks; infinite if the plan has to be compiled."""
        return STEP_SIZE + sum(STEP_SIZE + each.expanded_size for each in self.instructions)

    def follow(
        self, apply: Callable[[Instruction, Contents], Sequence[Any]], operands: Sequence[Any]
    ) -> list[Any]:
        """The results, given `apply`, which gives what one instruction writes."""
        contents = {**self.constants, **dict(zip(self.inputs, operands, strict=True))}
        for instruction, spent in zip(self.instructions, self._spent, strict=True):
            contents.update(zip(instruction.writes, apply(instruction, contents), strict=True))
            for register in spent:
                del contents[register]
        return [contents[register] for register in self.outputs]

    @functools.cached_property
    def _spent(self) -> list[set[Register]]:
        """For each instruction, the registers that it is the last to read."""
        needed, spent = set(self.outputs), []
        for instruction in reversed(self.instructions):
            spent.append(set(instruction.reads) - needed)
            needed.update(instruction.reads)
        return spent[::-1]

    def __str__(self) -> str:
        lines = [f"{register} = constant" for register in self.constants]
        for each in self.instructions:
            written = ", ".join(map(repr, each.writes))
            lines.append(f"{written} = {each.describe()} ({_names(each.reads)})")
            lines += [textwrap.indent(str(plan), "  ") for plan in each.plans]
        body = textwrap.indent("\n".join([*lines, f"return {_names(self.outputs)}"]), "  ")
        return f"plan({', '.join(map(repr, self.inputs))})\n{body}"


def _names(registers: Iterable[Register]) -> str:
    return ", ".join(f"r{register.number}" for register in dict.fromkeys(registers))

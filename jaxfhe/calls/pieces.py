"""Dividing a plan into the loops and branches that the host runs, and the pieces between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from jaxfhe.circuit import Plan
from jaxfhe.circuit.kinds.control import Call, Scan, Switch, While
from jaxfhe.circuit.kinds.tiles import Tiles
from jaxfhe.circuit.plan.plans import Instruction, Register


def divided(plan: Plan, by_turns: bool) -> Plan | None:
    """The same plan with only calls, loops and branches; None if it is best compiled whole.

    Args:
        by_turns: Whether each turn of a loop of unknown length counts as a tile. Such a loop
            cannot be cut along its own axis, though it may be long.
    """
    if not any(_has_tiles(each, by_turns) for each in plan.instructions):
        return None
    views = [each for each in plan.instructions if each.is_view]
    backwards: list[Instruction] = []
    between: list[Instruction] = []
    needed = set(plan.outputs)

    def end_piece() -> None:
        if call := _piece(plan, _with_views(between, views, needed), needed):
            backwards.append(call)
            needed.difference_update(call.writes)
            needed.update(call.reads)
        between.clear()

    for each in reversed(plan.instructions):
        if isinstance(each, Call) or _has_tiles(each, by_turns):
            end_piece()
            backwards.append(each)
            needed.update(each.reads)
        elif not each.is_view:
            between.append(each)
    end_piece()
    return dataclasses.replace(plan, instructions=tuple(reversed(backwards)))


def _has_tiles(instruction: Instruction, by_turns: bool) -> bool:
    if isinstance(instruction, Tiles):
        return True
    if by_turns and isinstance(instruction, While) and instruction.body.price.bootstraps:
        return True
    if isinstance(instruction, Scan) and not instruction.length:
        return False
    return isinstance(instruction, Call | Scan | Switch | While) and any(
        _has_tiles(each, by_turns) for plan in instruction.plans for each in plan.instructions
    )


def _with_views(
    instructions: Iterable[Instruction], views: list[Instruction], needed: set[Register]
) -> set[Instruction]:
    """These instructions, and the views that they read or that are `needed` after them.

    Each piece takes its views again, since a broadcast that one handed on would be held whole.
    """
    own = set(instructions)
    read = needed.union(*(each.reads for each in own))
    for view in reversed(views):
        if not read.isdisjoint(view.writes):
            own.add(view)
            read.update(view.reads)
    return own


def _piece(plan: Plan, own: set[Instruction], needed: set[Register]) -> Call | None:
    """A call of some of a plan's instructions, which gives what is `needed` of their results."""
    if not own:
        return None
    instructions = tuple(each for each in plan.instructions if each in own)
    written = dict.fromkeys(register for each in instructions for register in each.writes)
    read = dict.fromkeys(register for each in instructions for register in each.reads)
    constants = {r: value for r, value in plan.constants.items() if r in read}
    inputs = tuple(r for r in read if r not in written and r not in constants)
    outputs = tuple(r for r in written if r in needed)
    piece = Plan(plan.setting, inputs, constants, instructions, outputs)
    return Call(reads=inputs, writes=outputs, plan=piece)

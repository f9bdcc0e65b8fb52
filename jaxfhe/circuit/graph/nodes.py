"""The nodes of a circuit's graph.

A node stands for a whole array of blocks, and a *block* is one ciphertext of a small integer. So a
graph grows with the program, and not with the size of its arrays. This module has the nodes that
are given. Those that are computed are in `circuit.kinds`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxfhe.backends.timing import TimeModel
from jaxfhe.params import Parameters

Shape = tuple[int, ...]
Values = frozenset[int]
ClearArray = jax.Array | np.ndarray

_serials = itertools.count()

current_line: ContextVar[Any] = ContextVar("current_line", default=None)
"""Stands for the line of the user's code that new nodes are made for. `cost` reports by it."""


def device_share(size: int, devices: int) -> int:
    """One device's elements of an array, which is sharded over as many as divide its size."""
    return size // math.gcd(size, devices)


class CircuitError(AssertionError):
    """An algorithm broke a range or noise rule. This is a bug in jaxfhe, never bad input."""


@dataclass(frozen=True)
class Precision:
    """What the planner knows of precise rotations.

    Attributes:
        params: Decide their noise.
        time_model: Prices them.
        is_held: Whether the server key has the parts. If not, it is only known what they would do.
    """

    params: Parameters
    time_model: TimeModel
    is_held: bool


@dataclass(frozen=True)
class Setting:
    """Everything outside a program that decides its plan. It holds no key and no data.

    Attributes:
        max_noise: The highest noise level that may enter a bootstrap.
        goal: What the server key was told to `optimize_for`.
        time_model: Prices the bootstraps.
        devices: How many devices the program runs on.
        is_spread: Whether those devices share each level, rather than each take a shard of the
            arrays.
        precision: None if the parameters do not provide for precise rotations.
        unpacking: Prices the bootstraps that unpack a `PackedArray`, if the program takes one.
    """

    max_noise: int
    goal: str
    time_model: TimeModel
    devices: int = 1
    is_spread: bool = False
    precision: Precision | None = None
    unpacking: TimeModel | None = None

    @property
    def is_reproducible(self) -> bool:
        """Whether the circuit must be the same for any batch, on any number of devices."""
        return self.goal == "reproducibility"

    @property
    def shards(self) -> int:
        """How many devices an algorithm is to take an array to be sharded over."""
        return 1 if self.is_spread or self.is_reproducible else self.devices

    @property
    def spread(self) -> int:
        """How many devices share each level."""
        return self.devices if self.is_spread else 1


@dataclass(eq=False)
class Graph:
    """What the nodes of one circuit share.

    Attributes:
        level_worth: How many bootstraps take as long as one more level. 0 asks for the fewest
            bootstraps, and infinity for the fewest levels.
        leaning: Whether to use the precise key where estimates are too close to tell. None leaves
            it to the estimates.
        close_calls: What was chosen in those places.
        has_choices: Whether any algorithm has asked for `level_worth`.
        misses_precision: Whether an algorithm would have gained much from a precise key.
        nodes: Nodes by what they compute, so that nothing is computed twice.
        roots: Nodes that run in this order whether or not a result reads them: loops and branches.
    """

    setting: Setting
    level_worth: float = 0.0
    leaning: bool | None = None
    close_calls: set[bool] = field(default_factory=set)
    has_choices: bool = False
    misses_precision: bool = False
    nodes: dict[Hashable, Node] = field(default_factory=dict)
    roots: list[Node] = field(default_factory=list)


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Node:
    """An array of blocks. A bare `Node` is given: a digit of an operand, or of a loop's result.

    Attributes:
        graph: The circuit that the node belongs to; None if it is clear.
        values: Every value that an element can take.
        noise: Its noise level, in units of a fresh bootstrap's noise.
        depth: How many levels of bootstraps come before it is known.
        serial: Rises with each new node, so a node's sources have lower ones.
        line: The `current_line` when it was made.
    """

    graph: Graph | None
    shape: Shape
    values: Values
    noise: int = 1
    depth: int = 0
    serial: int = field(default_factory=_serials.__next__)
    line: Any = field(default_factory=current_line.get)

    @property
    def sources(self) -> Iterable[Node]:
        """The nodes that this one reads."""
        return ()


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class ClearNode(Node):
    """An array of clear integers, perhaps traced. It has no noise."""

    array: ClearArray


def ancestors(nodes: Iterable[Node], known: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`nodes` and all that they depend on, oldest first, leaving out `known` ones and theirs."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not known(node):
            found.add(node)
            pending.extend(node.sources)
    return sorted(found, key=lambda node: node.serial)

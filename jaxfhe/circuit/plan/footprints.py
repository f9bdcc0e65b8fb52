"""The memory that real keys and ciphertexts take, also when the key at hand is a simulated one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxfhe._jax.rowwise import CHUNK_ROTATIONS
from jaxfhe.backends import Backend
from jaxfhe.circuit.graph.nodes import Shape, device_share
from jaxfhe.circuit.run.bundles import Working
from jaxfhe.circuit.run.evaluator import Evaluator, longest_launch


class Given(NamedTuple):
    """The bytes of what an instruction reads.

    Attributes:
        spent: Those that are free again once it has read them.
        unmade: Those that are only views so far, and take memory if it needs them as arrays.
    """

    spent: int
    unmade: int


@dataclass(frozen=True)
class Sizes:
    """What decides how much of one device's memory a plan takes.

    Attributes:
        backend: The back end of real keys.
        words: Words in a block.
        longest_launch: The most rotations that the back end would put in one launch.
        shards: An array is taken to be sharded over as many of these devices as divide its size.
        thrift: That of the `Evaluator` that is to run the plan.
    """

    backend: Backend
    words: int
    longest_launch: int
    shards: int
    thrift: int = 1

    @staticmethod
    def of(evaluator: Evaluator, devices: int) -> Sizes:
        """The sizes for a key, or the real one that it simulates, on so many devices."""
        backend, words = evaluator.key.backend.real, evaluator.key.params.big_dimension + 1
        spread = evaluator.on(devices).spread_size
        rows = longest_launch(backend, words, spread)
        return Sizes(backend, words, rows, 1 if spread > 1 else devices)

    def rows(self, shape: Shape) -> int:
        """The elements of an array that one device holds."""
        return device_share(math.prod(shape), self.shards)

    @property
    def launch_rows(self) -> int:
        return self.longest_launch // self.thrift

    @property
    def store_bytes(self) -> int:
        return self.backend.store_bytes // self.thrift

    @property
    def block_bytes(self) -> int:
        """A block inside a circuit."""
        return Working.element_bytes(1, self.words)

    def launch_bytes(self, rows: int) -> int:
        """The working memory of a launch of up to so many rotations."""
        return self.row_wise_bytes(min(rows, self.launch_rows))

    def row_wise_bytes(self, rows: int) -> int:
        """The same for rotations by `map_rows`, whose chunks are alike on every back end."""
        return int(min(rows, CHUNK_ROTATIONS) * self.backend.launch_blocks * self.block_bytes)


class Budget(NamedTuple):
    """What a program is to be cut into tiles for.

    Attributes:
        room: The most bytes that it may take beside its operands.
        streams: Whether to cut long work into tiles even if it fits.
        is_optional: Whether it could also run whole, so that a long search is not worth while.
    """

    sizes: Sizes
    room: int
    streams: bool
    is_optional: bool

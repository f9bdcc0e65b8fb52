"""What work costs: its bootstraps, its levels, and their time by a time model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxfhe.backends.timing import TimeModel
from jaxfhe.circuit.graph.nodes import device_share


@dataclass(frozen=True)
class Price:
    """The cost of some work. Adding two prices gives that of doing one after the other.

    Attributes:
        bootstraps: Blind rotations, over all devices.
        depth: Levels that run one after another.
        seconds: The estimated time.
        busy_seconds: The time if every level filled the devices, which no schedule can beat.
        is_open: Whether a loop of unknown length bootstraps. One turn of it is counted.
    """

    bootstraps: int = 0
    depth: int = 0
    seconds: float = 0.0
    busy_seconds: float = 0.0
    is_open: bool = False

    @staticmethod
    def of_levels(
        model: TimeModel,
        levels: Iterable[Sequence[int]],
        sizes: Sequence[int],
        devices: int,
        spread: int,
    ) -> Price:
        """The price of levels that several arrays share.

        Args:
            levels: For each level, the rotations for each element of each array.
            sizes: The number of elements in each array.
            devices: An array is taken to be sharded over as many of these as divide its size.
            spread: How many devices share each level instead, if that is more than one.
        """
        local = sizes if spread > 1 else [device_share(size, devices) for size in sizes]
        bootstraps, rows = 0, []
        for level in levels:
            if count := sum(map(math.prod, zip(level, local, strict=True))):
                bootstraps += sum(map(math.prod, zip(level, sizes, strict=True)))
                rows.append(count)
        seconds = sum(model.level_seconds(count, spread) for count in rows)
        return Price(bootstraps, len(rows), seconds, model.row_seconds * sum(rows) / spread)

    def __add__(self, other: Price) -> Price:
        return Price(
            self.bootstraps + other.bootstraps,
            self.depth + other.depth,
            self.seconds + other.seconds,
            self.busy_seconds + other.busy_seconds,
            self.is_open or other.is_open,
        )

    def repeated(self, times: int | None) -> Price:
        """The price of doing the work so many times, or with None an unknown number of times."""
        if times is None:
            return dataclasses.replace(self, is_open=self.bootstraps > 0)
        return Price(
            self.bootstraps * times,
            self.depth * times,
            self.seconds * times,
            self.busy_seconds * times,
            self.is_open,
        )

    @staticmethod
    def slowest(branches: Sequence[Price]) -> Price:
        """The price of doing one of several things, not knowing which."""
        slowest = max(branches, key=lambda price: price.seconds)
        return dataclasses.replace(slowest, is_open=any(price.is_open for price in branches))

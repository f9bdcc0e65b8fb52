"""Work that can wait is moved to levels that have lanes to spare."""

import dataclasses
import itertools
import math
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxfhe
from jaxfhe.backends.timing import TimeModel
from jaxfhe.circuit import Setting
from jaxfhe.circuit.kinds import stages
from jaxfhe.circuit.plan.balancing import balanced


@dataclasses.dataclass(frozen=True)
class WavesOfFour(TimeModel):
    wave_seconds: float = 1.0

    def device_seconds(self, rows):
        return self.wave_seconds * math.ceil(rows / 4)


def in_waves(levels, sources, rows=lambda _: 1, wave_seconds=1.0):
    return balanced(levels, sources, rows, Setting(5, "auto", WavesOfFour(None, wave_seconds)))


@pytest.mark.parametrize(
    ("read", "expected"), [("bcde", ["bcde", "af"]), ("abcde", ["abcde", "f"])]
)
def test_a_wave_is_saved_only_by_work_that_can_wait(read, expected):
    sources = dict.fromkeys("abcde", "") | {"f": read}
    assert list(map("".join, in_waves(["abcde", "f"], sources))) == expected


@st.composite
def circuits(draw):
    """The levels, sources and rows of up to 30 pieces of work."""
    sources, level = {}, {}
    for work in range(draw(st.integers(1, 30))):
        sources[work] = draw(st.sets(st.sampled_from(range(work)), max_size=2)) if work else ()
        level[work] = max((level[source] + 1 for source in sources[work]), default=0)
    levels = [[work for work in level if level[work] == n] for n in range(max(level.values()) + 1)]
    return levels, sources, {work: draw(st.integers(1, 3)) for work in sources}.get


@hypothesis.settings(max_examples=100)
@hypothesis.given(circuits())
def test_work_follows_its_sources_and_takes_no_longer_at_any_speed(circuit):
    levels, sources, rows = circuit
    result = in_waves(*circuit)
    assert sorted(itertools.chain(*result)) == list(sources)
    assert all(result)
    assert len(result) == len(levels)
    place = {work: number for number, level in enumerate(result) for work in level}
    assert all(place[source] < place[work] for work in sources for source in sources[work])
    before, after = (sum(math.ceil(sum(map(rows, x)) / 4) for x in y) for y in (levels, result))
    assert after <= before
    assert in_waves(*circuit, wave_seconds=0.0137) == result


def test_a_product_on_an_h100_is_quicker_for_the_same_bootstraps(monkeypatch):
    client, server = jaxfhe.simulation_keys(jaxfhe.params.MULTI_BIT, device="h100")
    a, b = 0xFEDCBA9876543210, 0x9E3779B97F4A7C15
    operands = [client.encrypt(np.uint64(value)) for value in (a, b)]

    def product():
        return jaxfhe.lift(lambda x, y: x * y)

    assert client.decrypt(product()(server, *operands)) == a * b % 2**64
    ours = jaxfhe.cost(product(), server, *operands)
    monkeypatch.setattr(stages, "balanced", lambda levels, *_: levels)
    plain = jaxfhe.cost(product(), server, *operands)
    assert (ours.bootstraps, ours.depth) == (plain.bootstraps, plain.depth)
    assert ours.seconds < 0.95 * plain.seconds


@pytest.mark.parametrize("hosts", [1, 2])
def test_levels_that_several_hosts_share_are_left_alone(monkeypatch, hosts):
    client, server = jaxfhe.simulation_keys()
    server = server.optimize_for("latency").to(jax.devices("cpu")[:2], spread=True)
    x = client.encrypt(np.uint16(7))
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    monkeypatch.setattr(stages, "balanced", spy := mock.Mock(wraps=balanced))
    jaxfhe.cost(jaxfhe.lift(lambda x, y: x * y), server, x, x)
    assert spy.called == (hosts == 1)

"""A few seeded batches of the differential fuzzer."""

import pytest

from jaxfhe import radix
from jaxfhe.lifting.rules import elementwise
from tests.lifting import fuzz
from tests.sweeps import exhaustive


@pytest.mark.parametrize(
    ("seed", "count"),
    [
        (0, 4),
        exhaustive(1, 4),
        exhaustive(69, 6),
        (10, 3),
        (38, 3),
        (18, 3),
        exhaustive(12, 1),
        (97, 1),
        exhaustive(1, 12),
        exhaustive(20, 12),
    ],
)
def test_random_programs_match_jax(seed, count):
    compared, reports = fuzz.run_batch(seed, count)
    assert compared == count
    assert not reports, "\n\n".join(reports)


def test_those_batches_include_clear_64_bit_arguments_eager_and_jitted_on_several_devices():
    assert {"clear_64", "eager", "sharded"} <= set(fuzz.Call.of(10).features)
    assert {"clear_64", "jit", "sharded"} <= set(fuzz.Call.of(38).features)
    assert fuzz.Call.of(18).floats
    assert {"limited", "jit"} <= set(fuzz.Call.of(12).features)
    assert {"limited", "eager"} <= set(fuzz.Call.of(97).features)


def test_the_fuzzer_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(elementwise._OPERATIONS, "xor", radix.bitwise_or)
    monkeypatch.setattr(fuzz, "ELEMENTWISE", "{a} ^ {b}")
    assert "but JAX gives" in fuzz.run_batch(1, count=1)[1][0]

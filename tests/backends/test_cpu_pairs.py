"""A row that two threads share has the bytes of the same row in a batch, which one thread rotates.

The keys are random words, since no test here decrypts. `test_cpu.py` checks batches for noise.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxfhe.backends import CPU, cpu
from jaxfhe.scheme.geometry import Geometry
from tests.backends.test_cpu import instructions, label, on_the_cpu  # noqa: F401

pytestmark = pytest.mark.skipif(cpu.threads() < 2, reason="needs two processors")

# Each has enough steps for a second thread to arrive in time.
CLASSICAL = Geometry(128, 1, 2048, 23, 1, 1)
GEOMETRIES = [
    CLASSICAL,
    Geometry(64, 1, 2048, 22, 1, 4),
    Geometry(32, 2, 4096, 15, 2, 1),  # an odd number of polynomials, and the other outer radix
]

# Nothing can make a busy machine run two threads at once, so a test tries until it does.
MOST_TRIES = 5000


@functools.cache
def case(geometry, instruction_set):
    """A function that rotates one row on a device, and what a batch makes of that row."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**64, geometry.key_shape, np.uint64)
    keys = [CPU.prepare_key(geometry, words, device) for device in jax.devices("cpu")[:2]]
    lwe = rng.integers(0, 2**32, (cpu.threads(), geometry.lwe_dimension + 1), np.uint32)
    tables = rng.integers(0, 2**32, (cpu.threads(), 16), np.uint32)
    rotate = jax.jit(functools.partial(CPU.blind_rotate, geometry, instructions=instruction_set))
    expected = np.asarray(rotate(keys[0], lwe, tables))[:1]
    return lambda device=0: np.asarray(rotate(keys[device], lwe[:1], tables[:1])), expected


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=label)
def test_a_shared_row_has_the_bytes_of_a_row_in_a_batch(geometry, instructions):  # noqa: F811
    rotate, expected = case(geometry, instructions)
    enough = cpu.shared_phases() + geometry.steps
    for _ in range(MOST_TRIES):
        np.testing.assert_array_equal(rotate(), expected, strict=True)
        if cpu.shared_phases() >= enough:
            return
    pytest.fail("No row was shared.")


def test_a_row_is_the_same_when_other_callers_break_up_its_pair():
    rotate, expected = case(CLASSICAL, "best")
    with ThreadPoolExecutor(2) as callers:
        for result in callers.map(rotate, [0, 1] * 100):
            np.testing.assert_array_equal(result, expected, strict=True)

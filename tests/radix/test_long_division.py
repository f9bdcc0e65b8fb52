"""Each form of long division against Python's integers. The planner takes some only when wide."""

import numpy as np
import pytest

from jaxfhe import radix
from jaxfhe.circuit import refresh
from jaxfhe.data.dtypes import DType
from jaxfhe.radix import long_division
from tests.radix import oracle
from tests.radix.harness import LEAN, SHALLOW, Graph, cost

FORMS = [long_division._non_restoring, long_division._restoring, long_division._mirroring]


def check(graph, form, a, b, lengths, kind="encrypted"):
    types = [DType(2 * length, False) for length in (*lengths, min(lengths))]
    x, y = graph.operand(kind, a, types[0]), graph.encrypted(b, types[1])
    quotient, remainder = form(x.digits, [refresh(digit) for digit in y.digits])
    divisor = np.where(b, b, 1)
    expected = np.where(b, a // divisor, types[0].max), np.where(b, a % divisor, a & types[2].max)
    for row, dtype, wanted in zip((quotient, remainder), types[::2], expected, strict=True):
        graph.check(radix.Integer.from_digits(row[: dtype.blocks], dtype, a.shape), wanted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("lengths", "price", "max_noise", "kind"),
    [
        ((4, 4), SHALLOW, 5, "encrypted"),
        ((4, 3), LEAN, 5, "noisy"),
        ((6, 1), SHALLOW, 5, "encrypted"),
        ((2, 5), SHALLOW, 5, "encrypted"),
        ((4, 2), SHALLOW, 5, "known"),
        ((4, 2), SHALLOW, 3, "encrypted"),
        ((4, 2), LEAN, 2, "encrypted"),
    ],
)
def test_every_pair(form, lengths, price, max_noise, kind):
    a, b = np.indices([4**length for length in lengths]).reshape(2, -1)
    check(Graph(price, max_noise=max_noise), form, a, b, lengths, kind)


@pytest.mark.parametrize("form", FORMS[1:])
def test_divisors_of_every_length(form):
    dtype, rng = DType(38, False), np.random.default_rng(0)
    a, b = oracle.awkward_pairs(dtype, 300).astype(np.int64)
    more = rng.integers(2**38, size=(2, 1000)) >> rng.integers(38, size=(2, 1000)) // [[4], [1]]
    check(Graph(SHALLOW), form, *np.concatenate([[a, b], more], axis=1), (19, 19))


def test_mirrors_are_used_where_they_save_more_than_their_last_addition():
    def costs(dtype, price):
        graph = Graph(price)
        return cost(*radix.div_rem(graph.encrypted(1, dtype), graph.encrypted(1, dtype)))

    (mirrored, deeper), (plain, depth) = costs("uint64", 50), costs("uint64", SHALLOW)
    assert mirrored < 0.85 * plain
    assert deeper < 1.1 * depth
    assert costs("uint8", 50) == costs("uint8", SHALLOW)

"""The worked examples in the docstrings of `jaxfhe.radix` and of the networks above it."""

import numpy as np

from jaxfhe import radix
from jaxfhe.circuit import clear_array
from jaxfhe.data.dtypes import as_dtype
from jaxfhe.lifting import networks, positions
from jaxfhe.radix import carries, clear_weights, columns, counts, integers, long_division
from tests.radix.harness import LEAN, SHALLOW, Graph, cost

UINT32 = as_dtype("uint32")


def blocks(graph, *values):
    return [graph.encrypted(value, "uint2").digits[0] for value in values]


def number(graph, digits):
    return graph.decrypt(radix.Integer.from_digits(digits, UINT32, ()))


def pairs(rounds):
    return [[(r.lower(pair), r.higher(pair)) for pair in range(r.pairs)] for r in rounds]


def test_ranges():
    graph = Graph()
    a, b = (radix.cast(graph.encrypted(0, "uint8"), UINT32) for _ in range(2))
    found = [(x.bounds, x.width) for x in (radix.add(a, b), radix.mul(a, b), radix.sub(a, b))]
    assert found == [((0, 510), 5), ((0, 65025), 8), ((-255, 255), 5)]


def test_lazy_carries_and_pouring():
    def levels(first, is_lazy):
        graph = Graph(SHALLOW)
        a, b, c = (graph.encrypted(0, "uint64") for _ in range(3))
        x = first(a, b)
        x = x if is_lazy else radix.Integer.from_digits(x.digits, x.dtype, x.shape)
        return cost(radix.add(x, c))[1]

    assert (levels(radix.add, True), levels(radix.add, False)) == (5, 8)
    assert (levels(radix.mul, True), levels(radix.mul, False)) == (10, 14)
    assert list(integers._signed_bits(27, 8)) == [(0, -1), (2, -1), (5, 1)]


def test_columns_and_carries():
    graph = Graph()
    assert number(graph, columns.propagate([blocks(graph, 3, 2, 3, 1, 2), []])) == 3 + 4 * 2
    sums = [x + y for x, y in zip(blocks(graph, 3, 3, 2), blocks(graph, 1, 0, 1))]
    digits, carry = carries.resolve(sums)
    assert (number(graph, digits), number(graph, [carry])) == (0, 1)


def test_long_division_and_the_first_set_bit():
    graph = Graph()
    results = long_division._non_restoring(blocks(graph, 1, 3), blocks(graph, 3))
    assert [number(graph, row) for row in results] == [4, 1]
    results = long_division._mirroring(blocks(graph, 3, 1, 1), blocks(graph, 2))
    assert [number(graph, row) for row in results] == [11, 1]
    assert number(graph, counts._first_set(blocks(graph, 0, 0, 2, 1), 15)[0]) == 4 * 2 + 1


def test_windows_of_a_weight():
    windows = clear_weights._windows(radix.of(np.uint8([27, 0, 255]), UINT32), 2)
    assert [int(clear_array(window)[0]) for window in windows.values()] == [-5, 2]


def test_networks():
    assert pairs([networks.Round(0, 4, 2, 2, 2, pairs=4)]) == [[(0, 2), (1, 3), (4, 6), (5, 7)]]
    assert pairs(networks.sorting_rounds(4, 4)) == [[(0, 1), (2, 3)], [(0, 2), (1, 3)], [(1, 2)]]
    for price, size in ((SHALLOW, (3, 12)), (LEAN, (5, 11))):
        x = Graph(price).encrypted(np.zeros(8, int), "uint8")
        rounds = pairs(each.round for each in networks.prefix_rounds(x, 0))
        assert (len(rounds), sum(map(len, rounds))) == size
    windows = positions.by_formula((3, 2), positions.strided, 2, 1)
    assert windows.tolist() == [[0, 1], [2, 3], [4, 5]]

"""Outside `jit`, tiles show in the bar and can be stopped, in branches and loops and under vmap."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from jaxfhe.calls import stepwise
from tests.lifting import harness
from tests.sweeps import exhaustive
from tests.tiling.checks import draw

pytestmark = pytest.mark.filterwarnings("ignore:To stay within")

VALUES = draw(np.uint8, 16) % 4


@pytest.fixture
def bars(monkeypatch):
    """The bars that calls draw, each with the `steps` by which it advanced."""
    made = []

    class Bar(stepwise.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            self.steps = []
            made.append(self)

        def update(self, count=1):
            self.steps += [count] if count else []

    monkeypatch.setattr(stepwise, "tqdm", Bar)
    return made


def join(x):
    return x ^ (x[:, None] == x).any(1)


def branch(x, count):
    return lax.cond(count > 0, join, lambda x: x & 1, x)


def loop(x, count):
    return lax.fori_loop(0, count.astype(int), lambda _, x: join(x), x)


def scan(x, count):
    def turn(x, shift):
        return join(x) ^ shift, (x, shift)

    return lax.scan(turn, x, np.uint8([1, 2]) + count, reverse=True)


def called(f, lifted, *clear):
    client, server = harness.keys()
    got = lifted(server, client.encrypt(VALUES), *clear)
    assert not harness.differences(got, harness.quick_jit(f)(VALUES, *clear))


def in_tiles(f):
    """`f` lifted with half the working memory that one `join` takes whole."""
    client, server = harness.keys()
    least, whole = harness.memory_range(
        lambda limit: jaxfhe.lift(join, memory_bytes=limit), server, client.encrypt(VALUES)
    )
    return jaxfhe.lift(f, memory_bytes=(least + whole) / 2, progress=True)


def test_the_bar_counts_the_tiles_of_the_branch_that_is_taken(bars):
    lifted = in_tiles(branch)
    for count in np.uint8([1, 0]):
        called(branch, lifted, count)
    long, short = bars
    assert len(long.steps) > 1
    assert sum(long.steps) == long.total > short.total == sum(short.steps)


@pytest.mark.parametrize("f", [exhaustive(loop), exhaustive(scan)])
def test_the_bar_counts_the_tiles_of_each_turn(bars, f):
    called(f, in_tiles(f), np.uint8(2))
    (bar,) = bars
    assert len(bar.steps) > 2
    assert bar.total == (None if f is loop else sum(bar.steps))


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_loop_of_unknown_length_within_a_turn(bars, monkeypatch):
    def f(x, count):
        return lax.fori_loop(0, count, lambda _, x: x + 1, x[::-1])[::-1]

    def interrupt(_, count):
        if count:
            signal.raise_signal(signal.SIGINT)

    lifted = jaxfhe.lift(f, progress=True)
    with monkeypatch.context() as patch:
        patch.setattr(stepwise.tqdm, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            called(f, lifted, np.int32(3))
    for count in np.int32([3, 0]):
        called(f, lifted, count)
    assert [len(bar.steps) for bar in bars[1:]] == [3, 0]


@pytest.mark.exhaustive
def test_each_element_of_a_mapped_loop_stops_at_its_own_turn(bars):
    def f(x, count):
        return lax.fori_loop(0, count.astype(int), lambda _, x: x + 1, x)

    counts = np.arange(len(VALUES), dtype=np.uint8) % 3
    called(jax.vmap(f), jax.vmap(jaxfhe.lift(f, progress=True), (None, 0, 0)), counts)
    assert len(bars[0].steps) >= 2


def test_a_mapped_call_runs_a_tile_at_a_time(bars):
    client, server = harness.keys()
    x, lifted = client.encrypt(VALUES), in_tiles(lambda x, y: (x == y).any())
    got = jax.vmap(lifted, (None, 0, None))(server, x, x)
    assert not harness.differences(got, jnp.ones(len(VALUES), bool))
    (bar,) = bars
    assert len(bar.steps) > 1
    assert sum(bar.steps) == bar.total


@pytest.mark.exhaustive
@pytest.mark.parametrize("goal", ["throughput", "reproducibility"])
@pytest.mark.parametrize("axes", [(None, 0, None), (None, None, 0)])
def test_a_mapped_call_without_tiles_draws_one_bar(bars, goal, axes):
    client, server = harness.keys()
    x, lifted = client.encrypt(VALUES), jaxfhe.lift(lambda x: x + 1, progress=True)
    mapped = jax.vmap(lambda server, x, _: lifted(server, x), axes)
    got = mapped(server.optimize_for(goal), x, np.zeros(1))
    assert not harness.differences(got.reshape(-1), VALUES + 1)
    with jax.disable_jit():
        lifted(server, x)
    assert [bar.steps for bar in bars] == [[1], [1]]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, count: lax.cond(count > 0, lambda x: x + 7, lambda x: x, x),
        exhaustive(lambda x, count: lax.fori_loop(0, count, lambda _, x: x + 7, x)),
        exhaustive(lambda x, _: x + 7),
    ],
    ids=["branch", "loop", "two rows"],
)
def test_long_work_that_fits_gets_short_tiles(bars, f):
    client, server = jaxfhe.simulation_keys(jaxfhe.params.MULTI_BIT, device="h100")
    values = np.resize(VALUES, (2, 30_000))
    got = jaxfhe.lift(f, progress=True)(server, client.encrypt(values), np.int32(1))
    np.testing.assert_array_equal(client.decrypt(got), values + 7)
    assert len(bars[0].steps) > 3

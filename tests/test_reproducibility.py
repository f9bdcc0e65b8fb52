"""Under `optimize_for("reproducibility")`, a result's bytes follow from its operands alone.

Real keys are needed, since a simulated ciphertext is the same by any circuit.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxfhe
from jaxfhe import core, integer, params
from jaxfhe.backends import XLA, cuda, cuda_library
from jaxfhe.backends.evaluation import blind_rotate_rows
from jaxfhe.keys import parts
from jaxfhe.scheme import cmux, precise, rotation, torus
from tests.lifting.harness import quick_jit
from tests.sweeps import exhaustive

VALUES = np.array([[200, 7, 0, 255], [3, 100, 41, 1]], np.uint8)
ROTATION_PARTS = "bootstrap", "decompression", "random", "precise"


@pytest.fixture(scope="module")
def pair():
    client, server = jaxfhe.generate_keys(params.INSECURE_TEST, backend="cpu", compression=True)
    return client, server.optimize_for("reproducibility")


@pytest.fixture(scope="module")
def operands(pair):
    return jax.device_put(list(map(pair[0].encrypt, VALUES)), jax.devices("cpu")[0])


def bytes_of(*arrays):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(arrays)]


def test_the_batch_changes_the_circuit_only_outside_this_mode():
    client, server = jaxfhe.simulation_keys(device="h100")

    def per_element(key, size):
        x = jax.eval_shape(lambda x: jaxfhe.stack([x] * size), client.encrypt(np.uint32(1)))
        return jaxfhe.cost(integer.add, key, x, x).bootstraps / size

    mode = server.optimize_for("reproducibility")
    assert per_element(server, 1) > per_element(server, 600)
    assert per_element(mode, 1) == per_element(mode, 600) == per_element(server, 600)


@pytest.mark.parametrize("operation", [integer.mul, exhaustive(integer.max)])
def test_an_element_is_the_same_alone_and_in_any_batch(pair, operands, operation):
    (_, server), (x, y) = pair, operands
    alone = bytes_of(operation(server, x[1], y[1]))
    assert bytes_of(operation(server, x, y)[1]) == alone
    assert bytes_of(operation(server, x[::-1], y[1])[2]) == alone
    assert bytes_of(jax.jit(operation)(server, x, y)[1]) == alone


@pytest.mark.parametrize(
    "operation", [integer.lt, integer.shift_left, *map(exhaustive, (integer.add, integer.mul))]
)
def test_a_clear_operand_is_the_same_in_any_form(pair, operands, operation):
    (client, server), (x, _) = pair, operands
    alone = operation(server, x[0], 3)
    for result in [
        operation(server, x, VALUES[1])[0],
        operation(server, x[0], VALUES[1])[0],
        operation(server, x[0], jnp.uint8(3)),
    ]:
        assert bytes_of(result) == bytes_of(alone)
    assert client.decrypt(alone) == client.decrypt(operation(server.optimize_for("auto"), x[0], 3))


def test_a_lifted_function_is_the_same_for_one_row_of_a_batch(pair, operands):
    @jaxfhe.lift
    def f(x, shared):
        scaled = (x ^ 9) * np.uint8([[3], [77]]).sum()
        return x + (shared + shared * 5), scaled, x % shared, (shared ^ x // 3) & 7

    (_, server), (x, y) = pair, operands
    assert bytes_of([each[2] for each in f(server, x, y[0])]) == bytes_of(f(server, x[2], y[0]))


def test_vmap_maps_the_circuit_of_one_element(pair, operands):
    """JAX's own `vmap` would turn this branch into a selection, which is another circuit."""
    (client, server), (x, y) = pair, operands
    f = jaxfhe.lift(lambda x, y, flag: lax.cond(flag, lambda: x + y, lambda: x))
    flags = np.array([False, True, True, False])
    mapped = jax.vmap(jax.vmap(f, (None, 0, None, 0)), (None, None, 0, None))
    table = mapped(server, x, y, flags)
    assert np.array_equal(client.decrypt(table), VALUES[0] + VALUES[1, :, None] * flags)
    for row, column in ((3, 1), (2, 0)):
        assert bytes_of(table[row, column]) == bytes_of(f(server, x[column], y[row], flags[column]))
    prices = [
        jaxfhe.cost(g, server, x, y) for g in (integer.mul, jax.vmap(integer.mul, (None, 0, 0)))
    ]
    assert prices[0].bootstraps == prices[1].bootstraps


def test_fusing_changes_nothing(pair, operands):
    def program(server, x, y):
        total, _ = integer.overflowing_add(server, x, y)
        mixed = jaxfhe.stack([total[0], x[1]])
        return integer.gt(server, total, total[2]), integer.add(server, total, 1)[1:], mixed

    server = pair[1]
    apart = bytes_of(program(server, *operands))
    assert bytes_of(jaxfhe.fuse(program)(server, *operands)) == apart
    assert bytes_of(jax.jit(jaxfhe.fuse(program))(server, *operands)) == apart


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, exhaustive(AxisType.Auto)])
def test_sharding_changes_nothing(pair, operands, axis_type):
    (_, server), (x, y) = pair, operands
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    long = jaxfhe.concatenate([x, y, x])
    whole = bytes_of(integer.sum(server, long), integer.neg(server, long))
    key, sharded = server.to(mesh), jax.device_put(long, jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh):
        results = integer.sum(key, sharded), jax.vmap(integer.neg, (None, 0))(key, sharded)
    assert bytes_of(results) == whole


def check_wide_sums(client, server, batches):
    """Rows of a matrix product with clear weights, from ordinary inputs and from wide ones."""
    rng = np.random.default_rng(0)
    values = rng.integers(16, size=(batches[-1], 12), dtype=np.uint8)
    weights = rng.integers(-100, 100, size=(12, 3), dtype=np.int16)
    layer = jaxfhe.lift(lambda x: x.astype(np.int16) @ weights)
    ordinary = jaxfhe.simulation_keys(server.params)
    for wide in (False, True):
        x = client.encrypt(values, wide=wide)
        without = jaxfhe.cost(
            layer, ordinary[1].optimize_for("throughput"), ordinary[0].encrypt(values)
        )
        assert 3 * jaxfhe.cost(layer, server, x).bootstraps < without.bootstraps
        whole = layer(server, x)
        assert np.array_equal(client.decrypt(whole), values.astype(np.int16) @ weights)
        for rows in batches[:-1]:
            assert bytes_of(layer(server, x[-rows:])) == bytes_of(whole[-rows:]), (wide, rows)


def check_look_ups(client, server, batches, is_secret):
    """A batch of indices into one table, and one index into a batch of tables."""
    rng = np.random.default_rng(0)
    tables = rng.integers(256, size=(batches[-1], 32 if is_secret else 256), dtype=np.uint8)
    places = rng.integers(tables.shape[1], size=len(tables), dtype=np.uint8)
    table, index = client.encrypt(tables) if is_secret else tables, client.encrypt(places)
    read = jaxfhe.lift(lambda table, index: table[..., index])
    assert jaxfhe.cost(read, server, table[0], index[0]).bootstraps < 20
    read = quick_jit(read)
    alone = read(server, table[-1], index[-1])
    assert client.decrypt(alone) == tables[-1, places[-1]]
    for rows in batches:
        assert bytes_of(read(server, table[-1], index[-rows:])[-1]) == bytes_of(alone), rows
        assert bytes_of(read(server, table[-rows:], index[-1])[-1]) == bytes_of(alone), rows


@pytest.fixture(scope="module")
def precise_pair():
    client, server = jaxfhe.generate_keys(params.INSECURE_TEST, precise=True)
    return client, server.optimize_for("reproducibility")


def test_wide_sums_are_the_same_in_any_batch(precise_pair):
    check_wide_sums(*precise_pair, [1, 5])


@pytest.mark.parametrize("is_secret", [False, exhaustive(True)])
def test_look_ups_by_cmuxes_are_the_same_in_any_batch(precise_pair, is_secret):
    check_look_ups(*precise_pair, [3], is_secret)


def test_the_batch_does_not_decide_whether_the_precise_key_is_used():
    client, server = jaxfhe.simulation_keys(params.MULTI_BIT, precise=True, device="h100")
    server = server.optimize_for("reproducibility")
    table = np.arange(25, dtype=np.uint8) % 3  # for which the two methods are about even
    read = jaxfhe.lift(lambda index: jnp.asarray(table)[index])
    one, many = (jaxfhe.cost(read, server, client.encrypt(np.zeros(n, "u1"))) for n in (1, 100))
    assert 100 * one.bootstraps == many.bootstraps


def test_every_rotation_key_has_the_mode_until_another_goal_is_set():
    client = jaxfhe.generate_keys(params.INSECURE_TEST)[0]
    server = client.server_key(backend="cpu", compression=True, random=True, precise=True)

    def marks(key):
        return {key._part(name).is_reproducible for name in ROTATION_PARTS}

    moved = server.optimize_for("reproducibility").to(jax.devices("cpu")[0], backend="xla")
    assert (marks(server), marks(moved), marks(moved.optimize_for("auto"))) == ({0}, {1}, {0})


def test_no_call_goes_past_the_back_ends_reproducible_rotation(monkeypatch):
    client, server = jaxfhe.generate_keys(params.INSECURE_TEST, backend="xla", compression=True)
    server, x = server.optimize_for("reproducibility"), client.encrypt(np.uint8([1, 2, 3]))
    blocks, table = client.encrypt_blocks([1]), np.arange(16)

    def everything(key):
        switched = core.modulus_switch(key, core.keyswitch(key, blocks))
        return [
            core.blind_rotate(key, switched, table),
            core.bootstrap(key, blocks, table),
            jaxfhe.decompress(key, jaxfhe.compress(key, jaxfhe.sanitize(key, x))),
            jaxfhe.expand(key, sent),
            integer.add(key, x, integer.random(key, b"", "uint8")),
        ]

    sent = client.public_key().encrypt(True)
    monkeypatch.setattr(type(XLA), "blind_rotate", lambda *_: pytest.fail("It may vary by batch."))
    jax.jit(everything).lower(server)
    with pytest.raises(pytest.fail.Exception):
        jax.jit(everything).lower(server.optimize_for("auto"))


def test_the_xla_back_ends_products_are_exact_in_this_mode():
    rng, size, base_log = np.random.default_rng(0), 2048, 23
    ggsw = rng.integers(2**64, size=(1, 1, 2, 2, size), dtype=np.uint64)
    glwe = rng.integers(2**32, size=(1, 2, size), dtype=np.uint32)
    (digits,) = np.asarray(torus.decompose(jnp.asarray(glwe[0]), base_log, 1)).astype(np.uint64)
    sums = [sum(np.convolve(digits[r], ggsw[0, 0, r, c]) for r in range(2)) for c in range(2)]
    sums = np.pad(sums, [(0, 0), (0, 1)])
    expected = (sums[:, :size] - sums[:, size:] + np.uint64(2**31)) >> np.uint64(32)
    with jax.enable_x64(True):
        product = jax.jit(rotation.external_product, static_argnums=(2, 3))
        assert np.array_equal(product(ggsw, glwe, base_log, True)[0], expected)


def test_a_cmuxs_products_are_exact_in_this_mode():
    rng, size = np.random.default_rng(0), 2048
    digits, rows = rng.integers(-512, 513, (4, size)), rng.integers(-(2**53), 2**53, (4, 2, size))
    sums = [sum(np.convolve(digits[r], rows[r, c]) for r in range(4)) for c in range(2)]
    sums = np.pad(sums, [(0, 0), (0, 1)])
    with jax.enable_x64(True):
        product = np.asarray(jax.jit(cmux.product)(digits, rows / 2**54))
    error = ((product * 2**54).astype(np.int64) - sums[:, :size] + sums[:, size:]) % 2**54
    assert np.isin(error, [0, 1, 2**54 - 1]).all()  # float64 lacks the last bit of some.


def test_the_xla_back_end_computes_in_this_mode(pair, operands):
    (client, server), (x, _) = pair, operands
    server = server.to(jax.devices("cpu")[0], backend="xla")
    whole = jaxfhe.sanitize(server, x)
    assert np.array_equal(client.decrypt(whole), VALUES[0])
    assert bytes_of(whole[3]) == bytes_of(jaxfhe.sanitize(server, x[3]))


@pytest.mark.parametrize("own", [params.DEFAULT, params.MULTI_BIT], ids=["classical", "multi-bit"])
def test_by_the_h100s_measured_times_large_batches_keep_their_rate(own):
    for part in parts.named(ROTATION_PARTS):
        model = cuda.CudaTimeModel(part.recipe(own).geometry, cuda_library.H100)
        # Multi-bit rotations pass over the quickest kernel, which is very slow for a narrow level.
        share = 0.9 if model.geometry.grouping == 1 else 0.8
        for rows in (5000, 16_896):
            assert model.level_seconds(rows) > share * model.reproducibly().level_seconds(rows)
    classical = cuda.CudaTimeModel(precise.geometry(own), cuda_library.H100)
    assert classical.reproducibly().level_seconds(1) > 2 * classical.level_seconds(1)


@pytest.fixture(scope="module", params=["DEFAULT", "MULTI_BIT", "INSECURE_TEST"])
def keys(request):
    options = {"compression": True, "precise": True}
    client, server = jaxfhe.generate_keys(getattr(params, request.param), **options)
    return client, server.optimize_for("reproducibility")


@pytest.mark.gpu
class TestOnAGpu:
    # Within one wave of each kernel and just beyond it, and a batch that takes several kernels.
    BATCHES = 1, 8, 10, 11, 15, 16, 40, 41, 66, 67, 80, 81, 132, 133, 264, 528, 529, 1200

    @pytest.mark.parametrize("name", ["bootstrap", "decompression", "precise"])
    def test_a_row_is_the_same_in_every_kernels_range_of_batches(self, keys, name):
        key, rng, most = keys[1]._part(name), np.random.default_rng(0), self.BATCHES[-1]
        lwe = rng.integers(2**32, size=(most, key.geometry.lwe_dimension + 1), dtype=np.uint32)
        tables = rng.integers(2**32, size=(most, 16), dtype=np.uint32)
        rotate = jax.jit(blind_rotate_rows)
        whole = np.asarray(rotate(key, lwe, tables))
        for rows in self.BATCHES:
            assert np.array_equal(rotate(key, lwe[-rows:], tables[-rows:]), whole[-rows:]), rows

    def test_operations_are_the_same_alone_batched_jitted_and_fused(self, keys):
        client, server = keys
        values = np.random.default_rng(0).integers(2**16, size=(2, 300), dtype=np.uint16)
        x, y = map(client.encrypt, values)

        def program(server, x, y):
            total = integer.add(server, integer.mul(server, x, y), 7)
            return total, integer.lt(server, total, y), jaxfhe.sanitize(server, x)

        whole = program(server, x, y)
        assert np.array_equal(client.decrypt(whole[0]), values[0] * values[1] + np.uint16(7))
        for rows, run in [
            *((rows, program) for rows in (1, 3, 20, 70, 300)),
            (2, jax.jit(program)),
            (150, jax.jit(jax.vmap(program, (None, 0, 0)))),
            (5, jaxfhe.fuse(program)),
        ]:
            expected = bytes_of([each[-rows:] for each in whole])
            assert bytes_of(run(server, x[-rows:], y[-rows:])) == expected, rows

    def test_wide_sums_are_the_same_in_any_batch(self, keys):
        check_wide_sums(*keys, [1, 4, 20, 200])

    @pytest.mark.parametrize("is_secret", [False, True])
    def test_look_ups_by_cmuxes_are_the_same_in_any_batch(self, keys, is_secret):
        check_look_ups(*keys, [200], is_secret)

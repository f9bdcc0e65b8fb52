import dataclasses
import math
import types
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxfhe
from jaxfhe import backends, core
from jaxfhe.keys import material, parts, placement
from jaxfhe.params import DEFAULT, INSECURE_TEST

TABLE = np.arange(16)[::-1]
NATIVE = "cuda" if jax.default_backend() == "gpu" else "cpu"
replace = dataclasses.replace


@pytest.fixture(scope="module")
def pair():
    return jaxfhe.generate_keys(INSECURE_TEST, compression=True)


def works(client, server):
    result = core.bootstrap(server, client.encrypt_blocks([2, 9]), TABLE)
    return client.decrypt_blocks(result).tolist() == [13, 6]


def test_a_key_says_what_it_is(pair):
    _, server = pair
    assert server.backend == NATIVE
    assert repr(server.optimize_for("latency")) == (
        f"ServerKey(INSECURE_TEST, NO SECURITY, backend='{NATIVE}', compression=True, "
        "goal='latency')"
    )
    for key in jaxfhe.simulation_keys():
        assert "SIMULATION" in repr(key)
        assert "128" not in repr(key)
    with pytest.raises(ValueError, match="'fast'"):
        server.optimize_for("fast")


def test_another_server_key_serves_the_same_data(pair):
    client, server = pair
    another = client.server_key()
    assert another.key_id == server.key_id == client.key_id
    assert another._material()["bootstrap"].seed != server._material()["bootstrap"].seed
    assert works(client, another)


def test_a_new_key_compiles_nothing():
    compiled = []

    def count(event, seconds, **_):
        compiled.extend([event] if "backend_compile" in event else [])

    assert works(*jaxfhe.generate_keys(INSECURE_TEST))
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert works(*jaxfhe.generate_keys(INSECURE_TEST))
        assert not compiled
        jax.jit(lambda x: x + 1)(0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def test_seeds_and_bodies_rebuild_the_key(pair):
    _, server = pair
    unknown_noise = replace(INSECURE_TEST, lwe_noise_bound_log2=None, glwe_noise_bound_log2=None)
    rebuilt = jaxfhe.ServerKey._from_material(unknown_noise, server._material(), server._tag)
    for ours, theirs in zip(jax.tree.leaves(server), jax.tree.leaves(rebuilt), strict=True):
        assert np.array_equal(ours, theirs)
    with pytest.raises(ValueError, match="call for keys"):
        jaxfhe.ServerKey._from_material(DEFAULT, server._material(), server._tag)


def test_a_default_key_has_under_35_mb_of_bodies():
    recipes = parts.recipes(DEFAULT)
    assert sum(8 * math.prod(recipe.body_shape) for recipe in recipes.values()) < 35e6
    assert material.expanded_bytes(recipes) == 2 * 8192 * 919 * 8 + 918 * 4 * 2048 * 8


def test_a_key_is_free_to_follow_its_data_until_it_is_placed(pair):
    client, server = pair
    assert not any(leaf.committed for leaf in jax.tree.leaves(server))
    devices = jax.devices("cpu")
    for target, expected in [
        (devices[2], devices[2:3]),
        (devices[1:3], devices[1:3]),
        (Mesh(np.reshape(devices, (2, 2)), ("a", "b")), devices),
    ]:
        placed = server.optimize_for("throughput").to(target, spread=True)
        assert (placed.backend, placed._goal) == ("cpu", "throughput")
        assert placed._spread == (len(expected) > 1)
        for leaf in jax.tree.leaves(placed):
            assert leaf.devices() == set(expected)
            assert leaf.is_fully_replicated
    assert works(client, placed.to(devices[3]))


def test_keys_can_be_made_and_used_while_a_mesh_is_set():
    with jax.set_mesh(Mesh(jax.devices(), ("i",))):
        assert works(*jaxfhe.generate_keys(INSECURE_TEST))


def test_changing_back_end_loses_nothing(pair):
    client, server = pair
    device = jax.devices()[0]
    portable = server.to(device, backend="xla")
    assert portable.to(device).backend == portable._part("decompression").backend.name == "xla"
    assert works(client, portable)
    restored = portable.to(device, backend=NATIVE)
    assert jax.tree.structure(restored) == jax.tree.structure(server)
    assert all(map(np.array_equal, jax.tree.leaves(restored), jax.tree.leaves(server)))


@pytest.mark.parametrize(
    ("target", "backend", "error", "message"),
    [
        ("gpu", None, TypeError, "must be a jax.Device"),
        (7, None, TypeError, "The devices here are"),
        ([], None, ValueError, "one or more devices"),
        (jax.devices("cpu")[:1] * 2, None, ValueError, "each once"),
        (jax.devices("cpu")[0], "cuda", jaxfhe.BackendUnavailableError, "which is a CPU"),
        (jax.devices("cpu")[0], "metal", ValueError, "'metal'"),
        (jax.devices("cpu")[0], "simulation", ValueError, "simulation_keys"),
    ],
)
def test_bad_targets(pair, target, backend, error, message):
    with pytest.raises(error, match=message):
        pair[1].to(target, backend=backend)


@pytest.mark.skipif(NATIVE == "cuda", reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(jaxfhe.BackendUnavailableError, match="JAX sees no GPU"):
        jaxfhe.generate_keys(backend="cuda")


def test_there_is_no_silent_fallback(monkeypatch):
    def unusable(backend, geometry, device):
        raise jaxfhe.BackendUnavailableError("not built")

    for backend in backends.CPU, backends.CUDA:
        monkeypatch.setattr(type(backend), "check", unusable)
    for platform, message in [("gpu", "not built"), ("cpu", "not built"), ("tpu", "backend='xla'")]:
        with pytest.raises(jaxfhe.BackendUnavailableError, match=message):
            placement.choose(parts.recipes(DEFAULT), None, types.SimpleNamespace(platform=platform))


def test_a_key_on_the_wrong_platform(pair):
    client, server = pair
    elsewhere = "cpu" if NATIVE == "cuda" else "cuda"
    rotation = replace(server._evaluation.rotation, backend=backends.named(elsewhere))
    misplaced = replace(server, _evaluation=replace(server._evaluation, rotation=rotation))
    with pytest.raises(jaxfhe.BackendUnavailableError, match=r"server.to\(device\)"):
        works(client, misplaced)


@pytest.mark.parametrize(
    ("change", "compression", "field"),
    [
        ({"polynomial_size": 16384}, False, "polynomial_size"),
        ({"polynomial_size": 2**17, "glwe_dimension": 16}, False, "polynomial_size"),
        ({"pbs_level": 2}, False, "pbs_level"),
        ({"ks_level": 9}, False, "ks_level"),
        ({"compression": None}, True, "compression"),
        ({"lwe_noise_bound_log2": None}, False, "noise"),
    ],
)
def test_unsupported_parameters_are_named(change, compression, field):
    with pytest.raises(jaxfhe.UnsupportedParametersError, match=field):
        jaxfhe.generate_keys(replace(DEFAULT, **change), compression=compression)


def test_unreliable_parameters_warn():
    with pytest.warns(UserWarning, match="wrong with probability up to 2") as caught:
        jaxfhe.generate_keys(replace(INSECURE_TEST, ks_level=2))
    assert caught[0].filename == __file__


def test_a_closed_over_key_warns_once():
    client, server = jaxfhe.simulation_keys(INSECURE_TEST)
    blocks = client.encrypt_blocks([1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.vmap(lambda x: core.keyswitch(server, x))(blocks)
        jax.make_jaxpr(core.keyswitch)(server, blocks)
        assert not caught
        for _ in range(2):
            jax.make_jaxpr(lambda x: core.keyswitch(server, x))(blocks)
    large = jax.device_put(np.arange(1 << 14, dtype=np.int32))
    copies_constants = len(jax.jit(lambda x: x + large).lower(1).as_text()) > large.nbytes
    assert [(w.filename, "as an argument" in str(w.message)) for w in caught] == (
        [(__file__, True)] * copies_constants
    )


def test_no_result_shares_a_buffer_that_donation_would_delete():
    client, server = jaxfhe.simulation_keys(jaxfhe.params.INSECURE_TEST)
    x, block = client.encrypt(np.uint8(1)), client.encrypt_blocks(1)
    glwe = client.encrypt_glwe(np.zeros(256, int))
    results = [
        jaxfhe.trivial(server, 1, "uint4"),
        jax.jit(lambda key: jaxfhe.trivial(key, 1, "uint4"))(server),
        jaxfhe.sanitize(server, x),
        jaxfhe.compress(server, x),
        jaxfhe.expand(server, client.public_key().encrypt([True, False])),
        block * 2,
        jaxfhe.core.sample_extract(glwe),
    ]
    leaves = jax.tree.leaves((server, x, block, glwe, results))
    buffers = [leaf.unsafe_buffer_pointer() for leaf in leaves if leaf.size]
    assert len(set(buffers)) == len(buffers)

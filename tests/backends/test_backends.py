"""The back-end objects and their time models."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest

import jaxfhe
from jaxfhe import backends
from jaxfhe.backends import CPU, CUDA, SIMULATION, XLA
from jaxfhe.backends.timing import TimeModel
from jaxfhe.scheme.geometry import Geometry

GEOMETRY = Geometry(12, 1, 256, 22, 1, 1)
each_backend = pytest.mark.parametrize("backend", [CUDA, CPU, XLA, SIMULATION], ids=repr)


@dataclasses.dataclass(frozen=True)
class Waves(TimeModel):
    """A device that takes a second for each wave of up to 8 rows."""

    def device_seconds(self, rows):
        return -(-rows // 8)

    def gather_seconds(self, rows):
        return 0.25


@each_backend
def test_a_back_end_is_one_frozen_object_in_every_process(backend):
    assert pickle.loads(pickle.dumps(backend)) is copy.deepcopy(backend) is backend
    with pytest.raises(dataclasses.FrozenInstanceError):
        backend.store_bytes = 0


@each_backend
def test_a_time_model_can_be_a_cache_key(backend):
    model, again = backend.time_model(GEOMETRY), backend.time_model(dataclasses.replace(GEOMETRY))
    assert len({model, again, pickle.loads(pickle.dumps(model))}) == 1
    assert pickle.dumps(model) == pickle.dumps(again)
    assert model != backend.time_model(dataclasses.replace(GEOMETRY, lwe_dimension=16))


def test_each_name_gives_its_own_back_end_and_model():
    found = [backends.named(name) for name in ("cuda", "cpu", "xla")]
    assert found == [CUDA, CPU, XLA]
    assert len({backend.time_model(GEOMETRY) for backend in found}) == 3


def test_what_follows_from_one_device_s_time():
    model = Waves(GEOMETRY)
    assert [model.level_seconds(rows) for rows in (0, 1, 8, 9)] == [0, 1, 1, 2]
    assert (model.row_seconds, model.level_worth) == (1 / 8, 8)
    assert [model.devices_worth_using(rows, 4) for rows in (8, 9, 40, 800)] == [1, 2, 3, 4]
    assert model.level_seconds(40, devices=4) == 2.25


@pytest.mark.parametrize(("platform", "real"), [("gpu", CUDA), ("cpu", CPU)])
def test_a_simulated_key_is_priced_as_a_real_one_would_be(platform, real, monkeypatch):
    key = jaxfhe.simulation_keys()[1]._evaluation
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert key.backend is SIMULATION
    assert key.time_model == real.time_model(key.geometry)
    assert key.geometry.polynomial_size == jaxfhe.params.DEFAULT.polynomial_size


def test_a_pickled_key_in_another_layout_is_prepared_again(monkeypatch):
    client, server = jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, backend="cpu")
    rotation = server._evaluation.rotation
    rotation = dataclasses.replace(rotation, prepared=rotation.prepared[::-1])
    evaluation = dataclasses.replace(server._evaluation, rotation=rotation)
    with monkeypatch.context() as patch:
        patch.setattr("jaxfhe.keys.server.INTERFACE_VERSION", 0)
        pickled = pickle.dumps(dataclasses.replace(server, _evaluation=evaluation))
    values = np.arange(16)
    result = jaxfhe.core.bootstrap(pickle.loads(pickled), client.encrypt_blocks(values), values)
    np.testing.assert_array_equal(client.decrypt_blocks(result), values)

"""Models from Flax and Equinox, as their users write them."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxfhe
from jaxfhe.ml import quantize
from tests.ml.checks import assert_runs_encrypted, error, uniform, weights
from tests.sweeps import exhaustive

IMAGES = uniform(120, 6, 6, 2)


def drawn(make):
    """Random weights in the shape of what `make` gives. JAX's own random numbers compile slowly."""

    def leaf(path, like):
        if not isinstance(like, jax.ShapeDtypeStruct):
            return like
        name = jax.tree_util.keystr(path)
        own = weights(*like.shape, seed=len(name))
        return 1 + abs(own) if "var" in name else own / (1 + (like.ndim == 1))

    return jax.tree.map_with_path(leaf, eqx.filter_eval_shape(make))


class Residual(nn.Module):
    is_training: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(not self.is_training)(nn.Conv(4, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(x + nn.Conv(4, (3, 3))(x))
        x = nn.Dropout(0.5, deterministic=True)(nn.avg_pool(x, (2, 2)))
        return nn.softmax(nn.Dense(3)(x.reshape(len(x), -1)))


def flax_function(module, x, **options):
    variables = drawn(lambda: module.init(jax.random.key(0), x[:1]))
    return lambda x: module.apply(variables, x, **options)


@pytest.mark.parametrize("is_encrypted", [False, exhaustive(True)])
def test_a_flax_model(is_encrypted):
    f = flax_function(Residual(), IMAGES)
    model = quantize(f, IMAGES[:100])
    assert error(model, IMAGES[100:], jax.jit(f)(IMAGES[100:])) < 0.06
    if is_encrypted:
        assert_runs_encrypted(model, IMAGES[:1])


@pytest.mark.parametrize("is_encrypted", [False, exhaustive(True)])
def test_an_equinox_model(is_encrypted):
    def layers():
        key = jax.random.key(0)
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(2, 3, 3, key=key),
                eqx.nn.Lambda(jax.nn.silu),
                eqx.nn.AvgPool2d(2, 2),
                eqx.nn.Lambda(jax.numpy.ravel),
                eqx.nn.MLP(12, 3, 8, 1, key=key),
                eqx.nn.Lambda(jax.nn.log_softmax),
            ]
        )

    f, images = jax.vmap(drawn(layers)), IMAGES.transpose(0, 3, 1, 2)
    model = quantize(f, images[:100])
    assert error(model, images[100:], jax.jit(f)(images[100:])) < 0.06
    if is_encrypted:
        assert_runs_encrypted(model, images[:1])


def embedding_of_equinox():
    return jax.vmap(jax.vmap(eqx.nn.Embedding(500, 8, key=jax.random.key(0))))


def embedding_of_flax_nnx():
    # It uses JAX's private names, and so at times cannot be imported with the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(500, 8, rngs=rngs), nnx.Conv(8, 4, 2, padding="CAUSAL", rngs=rngs), nnx.gelu
    return nnx.Sequential(*layers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [embedding_of_equinox, embedding_of_flax_nnx])
def test_embeddings(make):
    f, tokens = make(), np.random.default_rng(0).integers(0, 500, (100, 4))
    model = quantize(f, tokens)
    assert error(model, tokens, f(tokens)) < 0.04
    assert_runs_encrypted(model, tokens[:1])


def test_batch_normalisation_in_training_mode_is_refused():
    f = flax_function(Residual(is_training=True), IMAGES, mutable=["batch_stats"])
    with pytest.raises(ValueError, match="inference mode"):
        quantize(lambda x: f(x)[0], IMAGES)


def test_a_refusal_inside_a_library_names_the_users_line():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(x)

    with pytest.raises(jaxfhe.UnsupportedOperationError, match=r"return nn.LayerNorm\(\)\(x\)"):
        quantize(flax_function(Normalised(), IMAGES), IMAGES)

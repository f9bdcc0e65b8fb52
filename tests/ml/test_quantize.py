"""`quantize` against the float functions themselves."""

import pickle
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jaxfhe
from jaxfhe.ml import quantize
from tests.ml.checks import assert_runs_encrypted, decoded, error, keys, uniform, weights
from tests.sweeps import exhaustive

A, B, C, BIAS = weights(6, 8), weights(8, 3), weights(8, 8), uniform(8) / 2
KERNEL, GROUPED, TABLE = weights(3, 3, 2, 4), weights(2, 2, 1, 4), uniform(300, 6)
ROWS, IMAGES = uniform(200, 6), uniform(200, 4, 4, 2)
TOKENS = np.random.default_rng(0).integers(0, 280, (200, 3))
pytestmark = pytest.mark.filterwarnings("error:The quantised model is far")


def hidden(activation):
    return lambda x: activation(x @ A + BIAS) @ B


def conv(x, kernel=KERNEL, padding="SAME", strides=(1, 1), **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=numbers, **options
    )


def pool(x, start, combine, padding="VALID", size=2):
    return lax.reduce_window(x, start, combine, (1, size, size, 1), (1, 2, 2, 1), padding)


def residual(x):
    h = nn.relu(x @ A)
    return nn.relu(h + h @ C) @ B


def mixed_columns(x):
    return jnp.asarray(TABLE)[x[:, 0].astype(np.int32)] @ A + x[:, 1:] @ A[1:]


# The first few run by default, and the rest of the sweep is exhaustive.
FUNCTIONS = {
    "relu": (hidden(nn.relu), ROWS),
    "gelu": (hidden(nn.gelu), ROWS),
    "relu6": (hidden(lambda x: nn.relu6(8 * x)), ROWS),
    "residual": (residual, ROWS),
    "concatenation": (lambda x: jnp.concatenate([nn.relu(x @ A)[:, :2], x], 1) @ C, ROWS),
    "embedding": (lambda t: jnp.take(TABLE, t, axis=0).mean(1) @ A, TOKENS),
    "grouped": (lambda x: conv(x, GROUPED, strides=(2, 1), feature_group_count=2), IMAGES),
    "steep sigmoid": (hidden(lambda x: nn.sigmoid(30 * x)), ROWS),
    "steep clip": (hidden(lambda x: jnp.clip(20 * x, -1, 1)), ROWS),
    "tanh": (hidden(jnp.tanh), ROWS),
    "leaky by channel": (hidden(lambda x: jnp.where(x > 0, x, BIAS * x)), ROWS),
    "square": (hidden(jnp.square), ROWS),
    "pole": (hidden(lambda x: jnp.log(abs(x) + 0.3)), ROWS),
    "upper limit": (hidden(lambda x: jnp.minimum(x, 0.1)), ROWS),
    "none": (hidden(lambda x: x), ROWS),
    "scaled relu": (hidden(lambda x: 1 - nn.relu(-x) * BIAS), ROWS),
    "masked": (hidden(lambda x: nn.relu(x * (BIAS > 0))), ROWS),
    "flat": (hidden(lambda x: jnp.stack([x, jnp.tanh(0 * x)]).sum(0)), ROWS),
    "sum and its relu": (lambda x: jnp.c_[x @ A, nn.relu(x @ A)] @ weights(16, 3), ROWS),
    "pruned": (
        lambda x: nn.relu(x @ (A * (BIAS > 0))) @ (B * (1 + 999 * (BIAS < 0))[:, None]),
        ROWS,
    ),
    "identity": (lambda x: x, ROWS),
    "last tanh": (lambda x: jnp.tanh(x @ A), ROWS),
    "scalars": (lambda x: nn.relu(3 * x + 1) - x, ROWS[:, 0]),
    "squeezed": (lambda x: (x @ A[:, :1]).squeeze(), ROWS),
    "weights first": (lambda x: (A.T @ x.T).T, ROWS),
    "weighted sum": (lambda x: (x * A[:, 0]).sum(1), ROWS),
    "difference": (lambda x: nn.relu(x @ A) - x[:, :1], ROWS),
    "maxout": (lambda x: jnp.maximum(*jnp.split(x @ A, 2, axis=1)), ROWS),
    "row maximum": (lambda x: (x @ A + BIAS).max(1), ROWS),
    "batched einsum": (lambda x: jnp.einsum("bhwc,wcf->bwhf", x, weights(4, 2, 5)), IMAGES),
    "positions": (lambda x: nn.relu(x @ A[:2] + uniform(4, 4, 8)) @ B, IMAGES),
    "padded maximum": (lambda x: pool(conv(x), -np.inf, lax.max, "SAME", 3), IMAGES),
    "padded average": (lambda x: pool(nn.elu(conv(x)), 0.0, lax.add, "SAME", 3) / 9, IMAGES),
    "pooled input": (lambda x: conv(pool(x, 0.0, lax.add)), IMAGES),
    "explicit padding": (
        lambda x: conv(jnp.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)]), padding="VALID"),
        IMAGES,
    ),
    "transposed": (lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME").mean((1, 2)), IMAGES),
    "flat images": (lambda x: conv(x.reshape(-1, 4, 4, 2)), IMAGES.reshape(-1, 32)),
    "bytes": (lambda x: x / 255 @ A, (127.5 * ROWS + 127.5).astype(np.uint8)),
    "one-hot": (lambda t: nn.one_hot(t[:, 0], 300) @ TABLE, TOKENS),
    "mixed columns": (mixed_columns, np.c_[TOKENS[:, 0], ROWS[:, 1:]]),
    "bfloat16": (lambda x: nn.silu(x.astype(jnp.bfloat16) @ A.astype(jnp.bfloat16)), ROWS),
}
NAMES = [exhaustive(name) if i > 3 else name for i, name in enumerate(FUNCTIONS)]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_is_close_to_its_function(name):
    f, x = FUNCTIONS[name]
    assert error(quantize(f, x[:150]), x[150:], jax.jit(f)(x[150:])) < 0.04


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [2, 3, 4, 8, 12, 16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_width_is_close_and_runs_encrypted(name, bits):
    f, x = FUNCTIONS[name]
    model = quantize(f, x, bits=bits)
    assert error(model, x, jax.jit(f)(x)) < max(10 / 2**bits, 0.01)
    if bits in (3, 8):
        assert_runs_encrypted(model, x[:2])


@pytest.fixture(scope="module")
def model():
    return quantize(hidden(nn.relu), ROWS, bits=4)


def test_real_keys_give_the_clear_results(model):
    assert_runs_encrypted(
        model, ROWS[:1], jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, precise=True)
    )


def test_a_public_key_serves_and_no_precise_key_is_needed(model):
    client, server = keys(precise=False)
    request = jaxfhe.expand(server, model.codec.encrypt(client.public_key(), ROWS[:2]))
    reply = client.decrypt(jaxfhe.lift(model)(server, request))
    np.testing.assert_array_equal(reply, model(model.codec.encode(ROWS[:2])), strict=True)


def test_a_model_is_integer_jax_for_any_batch_and_can_be_pickled(model):
    integers = model.codec.encode(ROWS[:5])
    assert not re.search(r"\bb?f(16|32|64)\[", str(jax.make_jaxpr(model)(integers)))
    expected = model(integers)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(integers[:1]), expected[:1])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(model)(integers), expected, strict=True)
    assert decoded(model, ROWS[:0]).shape == (0, 3)


def test_weights_have_the_bits_that_were_asked_for():
    model = quantize(lambda x: x @ A, ROWS, weight_bits=2)
    (constants,) = [
        c for c in jax.make_jaxpr(model)(np.uint8([[0] * 6])).consts if c.size == A.size
    ]
    assert set(np.unique(constants)) == {-1, 0, 1}


def test_each_channel_has_a_scale_of_its_own():
    sizes = np.float32(10.0 ** np.arange(-4, 4))

    def f(x):
        return nn.relu(x @ (A * sizes)) @ (C / sizes[:, None] * sizes)

    got, expected = decoded(quantize(f, ROWS), ROWS), f(ROWS)
    assert ((got - expected).std(0) < 0.04 * expected.std(0)).all()


def test_an_outlier_does_not_waste_the_range():
    f, samples = hidden(nn.relu), ROWS.copy()
    samples[7] *= 1e4
    assert error(quantize(f, samples), ROWS, f(ROWS)) < 0.03


def test_a_rare_large_activation_is_clipped():
    def f(x):
        return jnp.exp(8 * (x @ np.ones((6, 1), np.float32))) @ B[:1]

    samples = ROWS / 8
    samples[7] = 0.125  # within the range of every feature
    assert error(quantize(f, samples), ROWS / 8, f(ROWS / 8)) < 0.1


def test_a_rare_feature_keeps_its_range():
    samples = ROWS.copy()
    samples[2:, 0] = 0
    assert error(quantize(lambda x: x[:, 0], samples), samples, samples[:, 0]) < 0.05


def test_channels_may_be_on_the_first_axis():
    sizes = np.float32([[1], [1000]])
    model = quantize(lambda x: (x / sizes).reshape(-1, 6) @ A, ROWS.reshape(-1, 2, 3) * sizes)
    assert error(model, ROWS.reshape(-1, 2, 3) * sizes, ROWS @ A) < 0.02


@pytest.mark.parametrize(
    ("f", "samples"),
    [
        (lambda x: jnp.log(x) @ A, np.exp(9 * ROWS)),
        exhaustive(lambda x: (x @ A - 1e9 * (BIAS > 0)).argmax(1), ROWS),
    ],
)
def test_a_model_that_is_far_from_its_function_brings_a_warning(f, samples):
    with pytest.warns(UserWarning, match="far from the float") as caught:
        quantize(f, samples)
    assert caught[0].filename == __file__


def test_long_sums_never_wrap():
    ones = np.ones((2000, 1), np.float32) + uniform(2000, 1) / 9
    samples = uniform(40, 2000) / 9 + np.linspace(-1, 1, 40, dtype=np.float32)[:, None]
    model = quantize(lambda x: x @ ones, samples, bits=16)
    assert error(model, samples, samples @ ones) < 0.01


def by_hand(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "link",
    [
        nn.softmax,
        lambda x: nn.sigmoid(x / 2).reshape(-1, 2, 4),
        exhaustive(nn.log_softmax),
        exhaustive(by_hand),
        exhaustive(lambda x: nn.softmax(x.reshape(-1, 2, 4), 1)),
    ],
)
def test_a_last_softmax_or_sigmoid_is_left_to_the_client(link):
    model = quantize(lambda x: link(x @ A), ROWS)
    assert error(model, ROWS, link(ROWS @ A)) < 0.02
    assert "gather" not in str(jax.make_jaxpr(model)(model.codec.encode(ROWS)))


def test_argmax_gives_labels_and_sees_through_a_softmax():
    def f(x):
        return nn.softmax(x @ (A * (1.5 + BIAS)) + BIAS).argmax(-1)

    model = quantize(f, ROWS)
    labels = decoded(model, ROWS)
    assert labels.dtype == np.int64 and np.mean(labels == f(ROWS)) > 0.97


@pytest.mark.exhaustive
def test_argmax_runs_encrypted():
    assert_runs_encrypted(quantize(lambda x: (x @ A + BIAS).argmax(1), ROWS), ROWS[:9])


CATEGORIES = np.c_[TOKENS[:, 0] % 6, TOKENS[:, 1] % 2, ROWS[:, 2:]].astype(np.float32)


def beside_the_rest(made):
    return lambda x: jnp.c_[made(x), x] @ weights(made(x[:1]).shape[1] + 6, 3)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (12, 0.002), exhaustive(16, 0.002)])
@pytest.mark.parametrize(
    "f",
    [
        beside_the_rest(lambda x: jnp.asarray(A)[x[:, 0].astype(np.int32)]),
        beside_the_rest(lambda x: nn.one_hot(x[:, 0].astype(np.int32), 6)),
        beside_the_rest(lambda x: (x[:, :1] > 2.5).astype(np.float32)),
        lambda x: jnp.c_[jnp.asarray(TABLE)[x[:, 0].astype(np.int32)], x[:, 1:]] @ weights(11, 3),
        lambda x: (x[:, 0] > 2.5) + 3 * x[:, 2],
    ],
    ids=["embedding", "one-hot", "threshold", "long table", "sum"],
)
def test_flags_and_tokens_leave_the_other_features_their_bits(f, bits, most):
    model = quantize(f, CATEGORIES, bits=bits)
    assert error(model, CATEGORIES, f(CATEGORIES)) < most
    if bits == 8:
        assert_runs_encrypted(model, CATEGORIES[:2])


def test_short_integer_tokens_are_exact_indices():
    tokens = np.c_[TOKENS[:, 0] % 6 - 2, TOKENS[:, 1] % 3]
    model = quantize(lambda t: jnp.take(np.arange(40, 46), t, mode="clip"), tokens)
    np.testing.assert_array_equal(decoded(model, tokens), 40 + tokens.clip(0))
    summed = quantize(lambda t: jnp.arange(40, 50)[t[:, 0] + t[:, 1] + 2], tokens)
    np.testing.assert_array_equal(decoded(summed, tokens), 42 + tokens.sum(1))


def test_a_token_that_the_samples_lack_still_works():
    model = quantize(lambda t: jnp.asarray(TABLE)[t], TOKENS % 5, bits=6)
    np.testing.assert_allclose(decoded(model, [[299, 0, 77]])[0], TABLE[[299, 0, 77]], atol=0.02)


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("sort", lambda x: jnp.sort(x)),
        ("cumsum", lambda x: jnp.cumsum(x, 1)),
        ("mul", lambda x: x * (x @ A[:, :6])),
        ("dot_general", lambda x: jnp.einsum("bi,bi->b", x, x)),
        ("add", lambda x: nn.softmax(x + np.float32([0, 0, 0, 0, 0, -np.inf]))),
        ("fft", lambda x: jnp.fft.fft(x).real),
        ("traced", lambda x: x if x.sum() > 0 else -x),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(name, f):
    place = f"{__file__}:{f.__code__.co_firstlineno}: "
    with pytest.raises(jaxfhe.UnsupportedOperationError, match=f"^{re.escape(place)}.*{name}"):
        quantize(f, ROWS)


@pytest.mark.parametrize(
    ("f", "samples", "options", "kind", "message"),
    [
        (lambda x: x - x.mean(0), ROWS, {}, ValueError, "depends on the others"),
        (lambda x: x + np.arange(len(x))[:, None], ROWS, {}, ValueError, "its place"),
        (lambda x: x.sum(0), ROWS, {}, ValueError, "must be the batch"),
        (lambda x: (x, x), ROWS, {}, TypeError, "one array"),
        (jnp.zeros_like, ROWS, {}, ValueError, "does not depend"),
        (jnp.log, ROWS, {}, ValueError, "NaN or infinite"),
        (abs, ROWS[:1], {}, ValueError, "inputs that differ"),
        (abs, ROWS[:0], {}, ValueError, "inputs that differ"),
        (abs, [[1, np.nan], [2, 3]], {}, ValueError, "NaN"),
        (abs, [[1, np.inf], [2, 3]], {}, ValueError, "infinite"),
        (abs, [["1"], ["2"]], {}, TypeError, "real numbers"),
        (abs, ROWS, {"bits": 1}, ValueError, "from 2 to 16"),
        (abs, ROWS, {"weight_bits": 4.0}, TypeError, "weight_bits"),
        (A, ROWS, {}, TypeError, "takes a function"),
    ],
)
def test_bad_arguments_are_named(f, samples, options, kind, message):
    with pytest.raises(kind, match=message):
        quantize(f, samples, **options)


def test_a_model_refuses_what_is_not_its_integers(model):
    with pytest.raises(TypeError, match="codec.encode"):
        model(ROWS)
    with pytest.raises(TypeError, match="jaxfhe.lift"):
        model(model.codec.encrypt(keys()[0], ROWS))
    for whole in -1, 16, 2**32:
        with pytest.raises(ValueError, match="codec.encode"):
            model(np.full((1, 6), whole))
    with pytest.raises(ValueError, match=r"\(batch, 6\)"):
        model(np.zeros(6, np.uint8))


@pytest.mark.exhaustive
def test_importing_jaxfhe_gives_ml_without_scikit_learn():
    code = "import sys, jaxfhe; jaxfhe.ml.quantize; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

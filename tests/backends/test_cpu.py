import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxfhe.backends import CPU, cpu
from jaxfhe.errors import BackendUnavailableError, UnsupportedParametersError
from jaxfhe.scheme.geometry import Geometry
from tests.backends import oracle

TOY = Geometry(16, 2, 256, 12, 2, 1)

# Between them: every polynomial size, mask size and grouping, and so every radix on both widths.
GEOMETRIES = [
    TOY,
    Geometry(12, 4, 256, 8, 3, 3),
    Geometry(12, 4, 512, 23, 1, 1),
    Geometry(12, 3, 1024, 12, 2, 2),
    # Two polynomials and one level have a product of their own, with leaves of 16 or 64 points.
    *(Geometry(4, 1, size, 22, 1, 1) for size in (256, 512, 1024, 4096, 8192)),
    Geometry(12, 1, 2048, 23, 1, 1),
    Geometry(12, 1, 2048, 22, 1, 4),
    Geometry(12, 1, 2048, 16, 2, 1),
    Geometry(7, 1, 4096, 15, 2, 1),
    Geometry(4, 1, 8192, 8, 4, 1),
    Geometry(6, 1, 256, 11, 4, 1),  # more digits than the accumulator has bits
]


def label(value):
    return "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, Geometry) else None


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instructions(request):
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@functools.cache
def keys_for(geometry):
    keys = oracle.generate_keys(geometry)
    return keys, CPU.prepare_key(geometry, keys.bootstrap, jax.devices("cpu")[0])


def inputs(keys, rows, table_size=16):
    rng = np.random.default_rng(rows)
    lwe = oracle.encrypt(keys, rng.integers(0, 2**32, rows))
    return lwe, rng.integers(0, 2**32, (rows, table_size), np.uint32)


def rotate(geometry, lwe, tables, instructions="best"):
    key = keys_for(geometry)[1]
    return np.asarray(CPU.blind_rotate(geometry, key, lwe, tables, instructions=instructions))


def test_the_oracles_product_is_the_schoolbook_one():
    rng = np.random.default_rng(0)
    small, torus = rng.integers(-(2**31), 2**31, 2048), rng.integers(0, 2**64, 2048, np.uint64)
    expected = oracle.schoolbook(small.view(np.uint64), torus)
    np.testing.assert_array_equal(oracle.multiply(small, torus), expected)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=label)
def test_every_coefficient_is_the_rotated_tables(geometry, instructions):
    keys, _ = keys_for(geometry)
    lwe, tables = inputs(keys, 5)
    errors = oracle.rotation_errors(keys, lwe, tables, rotate(geometry, lwe, tables, instructions))
    assert np.abs(errors).max() < 7 * oracle.model_variance(keys) ** 0.5 < 2**-12


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(1, 1, 2048, 23, 1, 1),
        Geometry(1, 2, 1024, 23, 1, 1),
        Geometry(1, 4, 512, 23, 1, 1),
        Geometry(1, 1, 4096, 22, 1, 1),
        Geometry(1, 1, 8192, 22, 1, 1),
        Geometry(2, 1, 2048, 22, 1, 2),
        Geometry(3, 1, 2048, 22, 1, 3),
        Geometry(4, 1, 2048, 22, 1, 4),
    ],
    ids=label,
)
def test_the_floating_point_error_of_one_step_is_within_its_allowance(geometry, instructions):
    keys, _ = keys_for(geometry)
    k, size = geometry.glwe_dimension, geometry.polynomial_size
    lwe, tables = inputs(keys, 4, size)
    tables &= np.uint32(0xFFFFFC00)  # Nothing to round, so both sides have the same digits.
    difference = rotate(geometry, lwe, tables, instructions) - oracle.blind_rotate(
        keys, lwe, tables
    )
    allowance = oracle.model_variance(keys) - oracle.model_variance(keys, fft=False)
    # The key multiplies the masks' errors, and only one of the k + 1 inputs is not yet zero.
    variance = np.mean((difference.view(np.int32) / 2**32) ** 2) * (k * size / 2 + 1) * (k + 1)
    assert 0.02 * allowance < variance < 0.9 * allowance


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(64, 1, 2048, 23, 1, 1),  # steps of the default set
        Geometry(64, 1, 2048, 22, 1, 4),  # and of the multi-bit one
        Geometry(64, 1, 2048, 16, 2, 1),  # and of the precise key
        Geometry(64, 1, 256, 14, 2, 1),  # so few bits are dropped that biased ties would show
    ],
    ids=label,
)
def test_the_output_noise_lies_between_exact_arithmetic_and_the_model(geometry, instructions):
    keys, _ = keys_for(geometry)
    # A binary key makes a row's errors move together, so each row is only a few samples.
    lwe, tables = inputs(keys, 192, geometry.polynomial_size)
    errors = oracle.rotation_errors(keys, lwe, tables, rotate(geometry, lwe, tables, instructions))
    variance = np.mean(errors**2)
    assert 0.85 * oracle.model_variance(keys, fft=False) < variance
    assert variance < 1.1 * oracle.model_variance(keys)


def test_two_digits_of_16_bits_are_exact_and_balanced(instructions):
    geometry = Geometry(1, 1, 2048, 16, 2, 1)

    def rotation(key, lwe, tables):
        prepared = CPU.prepare_key(geometry, key, jax.devices("cpu")[0])
        return CPU.blind_rotate(geometry, prepared, lwe, tables, instructions=instructions)

    oracle.assert_two_balanced_digits(geometry, rotation)


@pytest.mark.parametrize("geometry", [TOY, Geometry(12, 4, 256, 8, 3, 3)], ids=label)
def test_rotations_at_the_edges_of_vectors_and_of_the_torus(geometry, instructions):
    keys, _ = keys_for(geometry)
    powers = [0, 1, 7, 8, 9, 15, 16, 17, 241, 249, 255, 256, 257, 263, 497, 505, 511]
    words = [power << 23 for power in powers] + [2**22 - 1, 2**22, 2**32 - 2**22, 2**32 - 1]
    lwe = np.repeat(np.array(words, np.uint32)[:, None], geometry.lwe_dimension + 1, axis=1)
    tables = inputs(keys, len(lwe), 256)[1]
    errors = oracle.rotation_errors(keys, lwe, tables, rotate(geometry, lwe, tables, instructions))
    assert np.abs(errors).max() < 2**-14


@pytest.mark.parametrize("table_size", [1, 2, 16, 128, 256])
def test_with_no_mask_the_result_is_exactly_the_shifted_table(table_size):
    keys, _ = keys_for(TOY)
    lwe, tables = inputs(keys, 40, table_size)
    lwe[:, :-1] = 0
    accumulators = rotate(TOY, lwe, tables)
    assert not accumulators[:, :-1].any()
    np.testing.assert_array_equal(accumulators[:, -1], oracle.expected_phases(keys, lwe, tables))


@pytest.mark.parametrize("geometry", [TOY, Geometry(12, 4, 256, 8, 3, 3)], ids=label)
def test_a_row_does_not_depend_on_its_batch(geometry):
    lwe, tables = inputs(keys_for(geometry)[0], 67)
    whole = rotate(geometry, lwe, tables)
    for rows in (0, 1, 3, 33):
        part = rotate(geometry, lwe[67 - rows :], tables[67 - rows :])
        np.testing.assert_array_equal(part, whole[67 - rows :], strict=True)


def test_threads_and_devices_share_one_prepared_key():
    keys, key = keys_for(TOY)
    lwe, tables = inputs(keys, 9)
    call = jax.jit(functools.partial(CPU.blind_rotate, TOY))

    def on(device):
        return np.asarray(call(jax.device_put(key, device), lwe, tables))

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(on, jax.devices("cpu")[:2] * 8):
            np.testing.assert_array_equal(result, rotate(TOY, lwe, tables))


@pytest.mark.parametrize("largest", [0, 8, 9, 64])
@pytest.mark.parametrize(
    "shape", [(0, 5, 64), (1, 7, 100), (3, 7, 100), (7, 131, 1040), (11, 131, 1040), (4, 3, 5)]
)
def test_the_limb_product_is_the_integer_one(shape, largest, instructions):
    rows, columns, depth = shape
    rng = np.random.default_rng(0)
    digits = rng.integers(-largest, largest + 1, (rows, depth), np.int8)
    limbs = rng.integers(-128, 128, (columns, depth), np.int8)
    # Nothing may saturate or overflow.
    digits[:1], digits[1:2], limbs[0], limbs[-1] = -largest, largest, -128, 127
    products = np.asarray(CPU.limb_product(digits, limbs, instructions=instructions))
    expected = digits.astype(np.int32) @ limbs.astype(np.int32).T
    np.testing.assert_array_equal(products, expected, strict=True)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"polynomial_size": 128}, "polynomial_size"),
        ({"polynomial_size": 16384}, "polynomial_size"),
        ({"glwe_dimension": 5}, "glwe_dimension"),
        ({"base_log": 33}, "pbs_base_log"),
        ({"levels": 0}, "pbs_level"),
        ({"grouping": 8}, "grouping_factor"),
    ],
)
def test_an_unsupported_geometry_is_refused_by_its_field(change, field):
    with pytest.raises(UnsupportedParametersError, match=field):
        CPU.check(dataclasses.replace(TOY, **change), jax.devices("cpu")[0])


def test_another_platform_is_refused():
    with pytest.raises(BackendUnavailableError, match="cannot run on"):
        CPU.check(TOY, SimpleNamespace(platform="gpu"))


def test_a_key_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"need uint64 \(16, 2, 3, 3, 256\)"):
        CPU.prepare_key(TOY, keys_for(TOY)[0].bootstrap[1:], jax.devices("cpu")[0])


def test_the_handlers_refuse_operands_that_they_would_overrun():
    keys, key = keys_for(TOY)
    lwe, tables = inputs(keys, 2)
    rotation = functools.partial(CPU.blind_rotate, TOY)
    for complaint, call in {
        "not prepared for these": lambda: rotation(np.asarray(key)[1:], lwe, tables),
        "LWE dimension": lambda: rotation(key, lwe[:, 1:], tables),
        "each row needs a table": lambda: rotation(key, lwe, tables[1:]),
        "power of two": lambda: rotation(key, lwe, tables[:, 1:]),
        "instruction set": lambda: rotation(key, lwe, tables, instructions="sve"),
        "polynomial size": lambda: CPU.blind_rotate(
            dataclasses.replace(TOY, polynomial_size=64), key, lwe, tables
        ),
        "digit is too large": lambda: CPU.limb_product(
            np.array([[0, 0], [1, -65]], np.int8), np.ones((1, 2), np.int8)
        ),
        "differ in length": lambda: CPU.limb_product(
            np.ones((1, 8), np.int8), np.ones((1, 4), np.int8)
        ),
    }.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=complaint):
            jax.block_until_ready(call())


def test_the_estimate_grows_with_the_batch_and_can_be_made_under_a_trace():
    geometry, estimates = Geometry(20, 1, 512, 20, 1, 2), []
    jax.eval_shape(
        lambda: estimates.extend(
            CPU.time_model(geometry).level_seconds(rows) for rows in range(300)
        )
    )
    assert estimates[0] == 0 < estimates[1] < estimates[-1]
    assert estimates == sorted(estimates)


def test_a_choice_between_batches_does_not_depend_on_the_calibration(monkeypatch):
    ratios = []
    for step_seconds in (1e-6, 1e-3):
        monkeypatch.setattr(cpu, "_step_seconds", lambda _, measured=step_seconds: measured)
        ratios.append(
            CPU.time_model(TOY).device_seconds(100) / CPU.time_model(TOY).device_seconds(1)
        )
    assert ratios[0] == pytest.approx(ratios[1])


def test_the_estimate_counts_on_two_threads_for_a_row_only_where_the_kernel_does(monkeypatch):
    monkeypatch.setattr(cpu, "_step_seconds", lambda _: 1e-5)
    monkeypatch.setattr(cpu, "_cores", lambda: 4)

    def seconds(polynomial_size, rows, threads):
        monkeypatch.setattr(cpu, "threads", lambda: threads)
        return CPU.time_model(Geometry(900, 1, polynomial_size, 23, 1, 1)).device_seconds(rows)

    alone = seconds(2048, 1, 1)
    assert alone / 2 < seconds(2048, 1, 2) == seconds(2048, 2, 4) < alone
    assert seconds(2048, 3, 4) == alone
    assert seconds(1024, 1, 2) == seconds(1024, 1, 1)

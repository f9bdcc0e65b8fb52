"""The CUDA kernels against the NumPy oracle. The planner and the errors need no GPU."""

import ctypes
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import jaxfhe
from jaxfhe.backends import CUDA, cuda, cuda_library, library
from jaxfhe.errors import BackendUnavailableError, UnsupportedParametersError
from jaxfhe.scheme.geometry import Geometry
from tests.backends import oracle

DEFAULT = Geometry(918, 1, 2048, 23, 1, 1)
MULTI_BIT = Geometry(920, 1, 2048, 22, 1, 4)
TWO_LEVELS = Geometry(919, 1, 2048, 16, 2, 1)
SHORT = dataclasses.replace(DEFAULT, lwe_dimension=7)
SHORT_MULTI_BIT = dataclasses.replace(MULTI_BIT, lwe_dimension=76)  # more steps than the ring holds
SHORT_TWO_LEVELS = dataclasses.replace(TWO_LEVELS, lwe_dimension=7)
TOY = Geometry(16, 2, 256, 8, 3, 1)
GENERAL = [
    TOY,
    Geometry(32, 4, 512, 23, 1, 1),
    Geometry(32, 3, 1024, 11, 2, 4),
    Geometry(30, 1, 2048, 14, 2, 3),
    Geometry(32, 1, 2048, 25, 1, 1),
    Geometry(32, 1, 2048, 15, 2, 1),
    Geometry(32, 1, 4096, 21, 1, 2),
    Geometry(8, 2, 8192, 10, 2, 1),
    Geometry(32, 1, 256, 2, 10, 1),
    Geometry(32, 1, 256, 16, 2, 2),
]
CLASSICAL_KERNELS = ("portable", "throughput", "half_sm", "one_sm", "two_sms", "eight_sms")
TWO_LEVEL_KERNELS = ("portable", "throughput", "one_sm", "two_sms", "eight_sms")
MULTI_BIT_KERNELS = ("portable", "throughput", "one_sm", "two_sms", "four_sms", "eight_sms")
L4 = cuda_library.Card("NVIDIA L4", (8, 9), 58, 24 * 2**30, 99 * 2**10, True)
MIG_SLICE = dataclasses.replace(
    cuda_library.H100,
    multiprocessors=16,
    clusters_of_two=8,
    clusters_of_four=0,
    clusters_of_eight=0,
)


def name(value):
    return "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, Geometry) else None


def with_each_kernel(classical, multi_bit):
    cases = [(classical, kernel) for kernel in CLASSICAL_KERNELS]
    cases += [(multi_bit, kernel) for kernel in MULTI_BIT_KERNELS]
    return cases


@pytest.fixture
def built():
    try:
        library.load("cuda")
    except BackendUnavailableError as error:
        if jax.default_backend() == "gpu":
            raise
        pytest.skip(str(error))


@functools.cache
def keys_of(geometry):
    keys = oracle.generate_keys(geometry)
    return keys, CUDA.prepare_key(geometry, keys.bootstrap, jax.devices()[0])


def random_inputs(geometry, rows, entries=16, seed=0):
    rng = np.random.default_rng(seed)
    lwe = rng.integers(0, 2**32, (rows, geometry.lwe_dimension + 1), np.uint32)
    return lwe, rng.integers(0, 2**32, (rows, entries), np.uint32)


def require_kernel(geometry, kernel):
    if kernel != "auto" and kernel not in cuda.kernels(
        geometry, cuda_library.describe(jax.devices()[0])
    ):
        pytest.skip(f"this GPU has no {kernel} kernel")


def rotate(geometry, lwe, tables, kernel="auto"):
    require_kernel(geometry, kernel)
    return CUDA.blind_rotate(geometry, keys_of(geometry)[1], lwe, tables, kernel=kernel)


def assert_rotated(geometry, lwe, tables, accumulators):
    errors = oracle.rotation_errors(keys_of(geometry)[0], lwe, tables, accumulators)
    assert np.abs(errors).max() < 2**-11


@pytest.mark.gpu
class TestKernels:
    @pytest.mark.parametrize(
        ("geometry", "kernel"),
        with_each_kernel(DEFAULT, MULTI_BIT) + [(geometry, "general") for geometry in GENERAL],
        ids=name,
    )
    def test_noise_lies_between_exact_arithmetic_and_the_model(self, geometry, kernel):
        keys, size = keys_of(geometry)[0], geometry.polynomial_size
        # A full table, because a flat one makes the first of a few steps unusually noisy.
        lwe, tables = random_inputs(geometry, 1024, entries=size)
        errors = oracle.rotation_errors(keys, lwe, tables, rotate(geometry, lwe, tables, kernel))
        to_32_bits = geometry.steps * (geometry.glwe_dimension * size / 2 + 1) / (12 * 2.0**64)
        # The first step rounds no mask, and a 32-bit decomposition rounds nothing.
        exact = oracle.model_variance(keys, fft=False) * (1 - 2 / geometry.steps)
        least = to_32_bits if geometry.base_log * geometry.levels == 32 else exact
        assert 0.95 * least < np.mean(errors**2) < 1.05 * (oracle.model_variance(keys) + to_32_bits)

    @pytest.mark.parametrize("kernel", MULTI_BIT_KERNELS)
    def test_multi_bit_digits_are_rounded_without_bias(self, kernel):
        # The model allows for far more, and would not notice if all ties were rounded up.
        keys, (lwe, tables) = keys_of(MULTI_BIT)[0], random_inputs(MULTI_BIT, 1024, entries=2048)
        errors = oracle.rotation_errors(keys, lwe, tables, rotate(MULTI_BIT, lwe, tables, kernel))
        assert 1 < np.mean(errors**2) / oracle.model_variance(keys, fft=False) < 1.3

    @pytest.mark.parametrize("kernel", TWO_LEVEL_KERNELS)
    def test_two_levels_keep_within_the_model_with_no_slack(self, kernel):
        keys, (lwe, tables) = keys_of(TWO_LEVELS)[0], random_inputs(TWO_LEVELS, 1024, entries=2048)
        errors = oracle.rotation_errors(keys, lwe, tables, rotate(TWO_LEVELS, lwe, tables, kernel))
        assert oracle.model_variance(keys, fft=False) < np.mean(errors**2)
        assert np.mean(errors**2) < oracle.model_variance(keys)

    @pytest.mark.parametrize("kernel", TWO_LEVEL_KERNELS)
    def test_two_levels_see_the_last_bit_of_a_table(self, kernel):
        lwe, tables = (np.repeat(part, 17, axis=0) for part in random_inputs(TWO_LEVELS, 1))
        tables[1:] += np.eye(16, dtype=np.uint32)
        accumulators = rotate(TWO_LEVELS, lwe, tables, kernel)
        errors = oracle.rotation_errors(keys_of(TWO_LEVELS)[0], lwe, tables, accumulators)
        # Neighbouring coefficients share some noise, so differences make the sharper test.
        correlations = np.corrcoef(np.diff(errors)) - np.eye(17)
        assert np.abs(correlations).max() < 0.2

    @pytest.mark.parametrize("kernel", TWO_LEVEL_KERNELS)
    def test_two_digits_of_16_bits_are_exact_and_balanced(self, kernel):
        geometry = dataclasses.replace(TWO_LEVELS, lwe_dimension=1)
        require_kernel(geometry, kernel)

        def rotation(key, lwe, tables):
            prepared = CUDA.prepare_key(geometry, key, jax.devices()[0])
            return CUDA.blind_rotate(geometry, prepared, lwe, tables, kernel=kernel)

        oracle.assert_two_balanced_digits(geometry, rotation)

    @pytest.mark.parametrize("kernel", TWO_LEVEL_KERNELS)
    def test_one_step_of_two_levels_matches_exact_arithmetic(self, kernel):
        geometry = dataclasses.replace(TWO_LEVELS, lwe_dimension=1)
        lwe, tables = random_inputs(geometry, 8, entries=2048)
        lwe[0], lwe[1] = 0, 2**32 - 1  # the second rounds up to a whole turn
        # Words whose differences have no digit of 2**15, which may take either sign.
        tables &= np.uint32(0x3FFF3FFF)
        exact = oracle.blind_rotate(keys_of(geometry)[0], lwe, tables)
        difference = np.asarray(rotate(geometry, lwe, tables, kernel)) - exact
        assert np.abs(difference.view(np.int32)).max() <= 4

    @pytest.mark.parametrize(
        ("geometry", "kernel"),
        with_each_kernel(SHORT, SHORT_MULTI_BIT)
        + [(SHORT_TWO_LEVELS, kernel) for kernel in TWO_LEVEL_KERNELS],
        ids=name,
    )
    def test_a_row_does_not_depend_on_its_batch(self, geometry, kernel):
        lwe, tables = random_inputs(geometry, 139)
        whole = np.asarray(rotate(geometry, lwe, tables, kernel))
        assert_rotated(geometry, lwe, tables, whole)
        for rows in (1, 2, 7, 9, 33):
            part = rotate(geometry, lwe[-rows:], tables[-rows:], kernel)
            np.testing.assert_array_equal(part, whole[-rows:])

    @pytest.mark.parametrize(
        ("geometry", "kernel"),
        [
            *with_each_kernel(Geometry(1, 1, 2048, 23, 1, 1), Geometry(4, 1, 2048, 12, 1, 4)),
            (Geometry(1, 1, 2048, 12, 1, 1), "auto"),
            (Geometry(3, 2, 512, 12, 1, 3), "general"),
        ],
        ids=name,
    )
    def test_one_step_matches_exact_arithmetic_in_every_word(self, geometry, kernel):
        lwe, tables = random_inputs(geometry, 5, entries=geometry.polynomial_size)
        lwe[0], lwe[1] = 0, 2**32 - 1  # the second rounds up to a whole turn
        # Digits of 9 bits: small enough for exact products, and far from a tie in their rounding.
        tables = tables >> 23 << 32 - geometry.base_log | 2**3
        exact = oracle.blind_rotate(keys_of(geometry)[0], lwe, tables)
        difference = np.asarray(rotate(geometry, lwe, tables, kernel)) - exact
        assert np.abs(difference.view(np.int32)).max() <= 4

    @pytest.mark.parametrize("geometry", [SHORT, SHORT_MULTI_BIT, SHORT_TWO_LEVELS, TOY], ids=name)
    def test_every_batch_and_table_size(self, geometry):
        sizes = [
            (1, 1),
            (19, 4),
            (41, 2),
            (67, 16),
            (133, 64),
            (600, geometry.polynomial_size),
            (1200, 16),
        ]
        for rows, entries in sizes:
            lwe, tables = random_inputs(geometry, rows, entries)
            assert_rotated(geometry, lwe, tables, rotate(geometry, lwe, tables))
        empty = rotate(geometry, *random_inputs(geometry, 0))
        assert empty.shape == (0, geometry.glwe_dimension + 1, geometry.polynomial_size)

    @pytest.mark.parametrize(
        "geometry", [Geometry(1, 1, 2048, 23, 1, 1), Geometry(4, 1, 2048, 22, 1, 4)], ids=name
    )
    def test_an_output_beyond_4_gibibytes(self, geometry):
        lwe, tables = random_inputs(geometry, 300_000)
        assert_rotated(geometry, lwe[-3:], tables[-3:], rotate(geometry, lwe, tables)[-3:])

    @pytest.mark.parametrize("geometry", [SHORT, SHORT_MULTI_BIT, SHORT_TWO_LEVELS, TOY], ids=name)
    def test_a_cuda_graph_replays_from_several_threads(self, geometry):
        def scanned(key, lwe, tables):
            return jax.lax.map(lambda pair: CUDA.blind_rotate(geometry, key, *pair), (lwe, tables))

        options = {"xla_gpu_graph_min_graph_size": 1}
        run = jax.jit(scanned, compiler_options=options)

        def work(seed):
            lwe, tables = random_inputs(geometry, 3 * 20, seed=seed)
            result = run(keys_of(geometry)[1], lwe.reshape(3, 20, -1), tables.reshape(3, 20, -1))
            assert_rotated(geometry, lwe, tables, np.concatenate(np.asarray(result)))

        work(0)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(1, 9)))

    def test_wrong_operands_are_errors_and_leave_the_gpu_usable(self):
        key, (lwe, tables) = keys_of(TOY)[1], random_inputs(TOY, 2)
        for operands, kernel, message in [
            ((key[:-4], lwe, tables), "auto", "prepared key has shape"),
            ((key, lwe[:, 1:], tables), "auto", r"input has shape \(2, 16\), but needs \(2, 17\)"),
            ((key, lwe, tables[:1]), "auto", "input has shape"),
            ((key, lwe, tables[:, :3]), "auto", "power of two"),
            ((key, lwe, tables), "throughput", 'No kernel "throughput"'),
        ]:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
                CUDA.blind_rotate(TOY, *operands, kernel=kernel).block_until_ready()
        assert_rotated(TOY, lwe, tables, rotate(TOY, lwe, tables))

    def test_properties_describe_the_card(self):
        device = jax.devices()[0]
        card = cuda_library.describe(device)
        assert card.multiprocessors == device.core_count
        assert ".".join(map(str, card.compute_capability)) == device.compute_capability
        assert card.memory_bytes >= device.memory_stats()["bytes_limit"]
        assert 8 * card.clusters_of_eight <= 4 * card.clusters_of_four <= 2 * card.clusters_of_two
        assert 2 * card.clusters_of_two <= card.multiprocessors
        if card.compute_capability == (9, 0) and card.multiprocessors > 100:  # not a MIG slice
            assert card.clusters_of_eight >= 8


class TestPlanner:
    @pytest.mark.parametrize("card", [cuda_library.H100, L4, MIG_SLICE], ids=["H100", "L4", "MIG"])
    @pytest.mark.parametrize("geometry", [DEFAULT, MULTI_BIT, TWO_LEVELS, TOY], ids=name)
    def test_time_never_falls_and_no_single_kernel_beats_the_plan(self, geometry, card):
        rows = [*range(700), *range(700, 6000, 11)]
        planned = np.array(
            [cuda.CudaTimeModel(geometry, card).rotation_seconds(count) for count in rows]
        )
        assert planned[0] == 0
        assert np.all(np.diff(planned) > -1e-12)
        for kernel in cuda.kernels(geometry, card):
            forced = [
                cuda.CudaTimeModel(geometry, card).rotation_seconds(count, kernel=kernel)
                for count in rows
            ]
            assert np.all(planned <= np.array(forced) + 1e-12)

    def test_a_last_partial_wave_takes_the_cheapest_kernel(self):
        seconds = cuda.CudaTimeModel(DEFAULT, cuda_library.H100).rotation_seconds
        assert seconds(16_897) == pytest.approx(seconds(16_896) + seconds(1, kernel="eight_sms"))

    def test_a_card_that_is_not_present_can_be_priced(self):
        h100, l4 = (cuda.CudaTimeModel(DEFAULT, card) for card in (cuda_library.H100, L4))
        assert l4.row_seconds > 2 * h100.row_seconds  # It has under half the multiprocessors.
        assert h100.rotation_seconds(1) < h100.level_seconds(1) < h100.level_seconds(1, devices=2)

    def test_each_card_gets_only_kernels_that_it_can_run(self):
        assert cuda.kernels(DEFAULT, cuda_library.H100) == CLASSICAL_KERNELS
        assert cuda.kernels(MULTI_BIT, cuda_library.H100) == MULTI_BIT_KERNELS
        assert cuda.kernels(TWO_LEVELS, cuda_library.H100) == TWO_LEVEL_KERNELS
        assert cuda.kernels(TWO_LEVELS, L4) == ("portable",)
        for change in ({"base_log": 15}, {"lwe_dimension": 920, "grouping": 4}):
            other = dataclasses.replace(TWO_LEVELS, **change)
            assert cuda.kernels(other, cuda_library.H100) == ("general",)
        assert cuda.kernels(DEFAULT, L4) == cuda.kernels(MULTI_BIT, L4) == ("portable",)
        assert "throughput" not in cuda.kernels(
            dataclasses.replace(DEFAULT, base_log=22), cuda_library.H100
        )
        assert cuda.kernels(TOY, cuda_library.H100) == ("general",)
        with pytest.raises(ValueError, match="No kernel 'throughput'"):
            cuda.CudaTimeModel(DEFAULT, L4).rotation_seconds(1, kernel="throughput")

    @pytest.mark.parametrize(
        ("counts", "classical", "multi_bit"),
        [
            ((8, 4, 2), {"two_sms", "eight_sms"}, {"two_sms", "four_sms", "eight_sms"}),
            # A lone cluster leaves none to build its bundles.
            ((8, 3, 1), {"two_sms", "eight_sms"}, {"two_sms", "four_sms"}),
            ((8, 1, 0), {"two_sms"}, {"two_sms"}),
            ((0, 0, 0), set(), set()),
        ],
    )
    def test_only_clusters_that_the_card_holds_are_planned(self, counts, classical, multi_bit):
        fields = "clusters_of_two", "clusters_of_four", "clusters_of_eight"
        card = dataclasses.replace(MIG_SLICE, **dict(zip(fields, counts, strict=True)))
        for geometry, clustered in [(DEFAULT, classical), (MULTI_BIT, multi_bit)]:
            available = cuda.kernels(geometry, card)
            assert set(available) - {"portable", "throughput", "half_sm", "one_sm"} == clustered
            forced = [
                cuda.CudaTimeModel(geometry, card).rotation_seconds(1, kernel=kernel)
                for kernel in available
            ]
            assert cuda.CudaTimeModel(geometry, card).rotation_seconds(1) == min(forced)

    @pytest.mark.parametrize("capability", [(10, 0), (12, 0)])
    def test_later_cards_get_no_hopper_kernel(self, capability):
        card = dataclasses.replace(cuda_library.H100, compute_capability=capability)
        assert cuda.kernels(DEFAULT, card) == cuda.kernels(MULTI_BIT, card) == ("portable",)

    @pytest.mark.parametrize(("hosts", "models"), [(1, 2), (2, 1)])
    def test_hosts_plan_alike_though_their_chips_differ(self, monkeypatch, hosts, models):
        monkeypatch.setattr(jax, "process_count", lambda: hosts)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [None])
        chips = [
            dataclasses.replace(cuda_library.H100, clusters_of_four=2 * n, clusters_of_eight=n)
            for n in (14, 16)
        ]
        monkeypatch.setattr(cuda_library, "describe", mock.Mock(side_effect=chips))
        assert len({cuda_library.first_card.__wrapped__() for _ in chips}) == models

    def test_a_gpu_is_priced_where_its_kernels_were_not_built(self, monkeypatch):
        missing = mock.Mock(side_effect=BackendUnavailableError("The cuda kernels are missing."))
        monkeypatch.setattr(cuda_library, "load", missing)
        client, server = jaxfhe.simulation_keys(precise=True, device="a100")
        x = client.encrypt(np.arange(37, dtype=np.uint8))
        price = jaxfhe.cost(jaxfhe.lift(lambda x: x * x), server, x)
        assert price.seconds > 0
        assert price.fits

    @pytest.mark.usefixtures("built")
    @pytest.mark.parametrize(
        "geometry", [DEFAULT, MULTI_BIT, Geometry(900, 4, 8192, 4, 8, 3)], ids=name
    )
    def test_scratch_is_bounded_at_any_batch(self, geometry):
        shapes = [
            jax.ShapeDtypeStruct(shape, np.uint32) for shape in [(1,), (10**7, 1), (10**7, 16)]
        ]
        (call,) = jax.make_jaxpr(functools.partial(CUDA.blind_rotate, geometry))(*shapes).eqns
        assert call.outvars[1].aval.size <= 64 * 2**20


@pytest.mark.usefixtures("built")
class TestKeyTransform:
    def test_the_spectrum_is_rounded_once(self):
        geometry = Geometry(1, 1, 256, 8, 1, 1)
        key = np.random.default_rng(0).integers(0, 2**64, geometry.key_shape, np.uint64)
        spectrum = cuda._transform_key(geometry, key).view(np.complex128)[-128:]

        frequencies = np.array([int(f"{slot:07b}"[::-1], 2) for slot in range(128)])
        exponents = np.outer(1 + 4 * frequencies, np.arange(256)) % 512
        roots = np.exp(1j * np.arccos(np.longdouble(-1)) * exponents / 256)
        exact = roots @ key[0, 0, 1, 1].view(np.int64).astype(np.longdouble) / 2**32 / 128
        # One rounding gives about 0.4 * 2**-53 here, and a transform in float64 about 2 * 2**-53.
        assert np.linalg.norm(spectrum - exact) < 0.6 * 2**-53 * np.linalg.norm(exact)

    def test_a_key_of_another_shape_is_refused(self):
        with pytest.raises(ValueError, match=r"need uint64 \(16, 3, 3, 3, 256\)"):
            cuda._transform_key(TOY, np.zeros((16, 3, 3, 3, 128), np.uint64))


class TestCheck:
    @pytest.mark.parametrize(
        ("change", "field"),
        [
            ({"polynomial_size": 128}, "polynomial_size"),
            ({"polynomial_size": 16384}, "polynomial_size"),
            ({"glwe_dimension": 5}, "glwe_dimension"),
            ({"base_log": 33}, "pbs_base_log"),
            ({"levels": 2}, "pbs_level"),
            ({"grouping": 4}, "grouping_factor"),
            ({"lwe_dimension": 0}, "lwe_dimension"),
        ],
    )
    def test_unsupported_parameters_name_the_field(self, change, field):
        with pytest.raises(UnsupportedParametersError, match=f"need {field} to be"):
            CUDA.check(dataclasses.replace(DEFAULT, **change), jax.devices()[0])

    def test_a_cpu_is_refused(self):
        with pytest.raises(BackendUnavailableError, match="needs an NVIDIA GPU"):
            CUDA.check(DEFAULT, jax.devices("cpu")[0])

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            ({"major": 7, "minor": 5}, r"compute capability 7\.5, but the CUDA kernels need 8\.0"),
            ({"shared_bytes": 64 * 1024}, "64 KiB of shared memory, but the CUDA kernels need 99"),
            ({"cooperative": 0}, "without cooperative launches"),
            ({"query": b"cudaErrorInsufficientDriver"}, r"CUDA 13\.1, .* supports CUDA 12\.4"),
            ({"probe": b"cudaErrorUnsupportedPtxVersion"}, r"CUDA 13\.1, .* supports CUDA 12\.4"),
            ({"query": b"cudaErrorNoDevice"}, "cannot describe .* cudaErrorNoDevice"),
            ({"probe": b"cudaErrorNoKernelImageForDevice"}, "cannot load the CUDA kernels"),
        ],
    )
    def test_an_unusable_gpu_says_why(self, monkeypatch, fault, message):
        def describe(_ordinal, found):
            healthy = cuda_library._DriverReport(12040, 13010, 8, 9, 58, 99 * 1024, 1, 24 * 2**30)
            ctypes.pointer(found)[0] = healthy
            for field, value in fault.items():
                setattr(found, field, value)
            return fault.get("query")

        native = mock.Mock(jaxfhe_cuda_properties=describe)
        native.jaxfhe_cuda_shared_bytes.return_value = 99 * 1024
        native.jaxfhe_cuda_probe.return_value = fault.get("probe")
        monkeypatch.setattr(cuda_library, "load", lambda: native)
        device = mock.Mock(platform="gpu", device_kind="NVIDIA L4")
        device.client.platform_version = "PJRT C API\ncuda 12040"
        with pytest.raises(BackendUnavailableError, match=message):
            CUDA.check(DEFAULT, device)

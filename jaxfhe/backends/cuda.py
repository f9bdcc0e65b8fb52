"""The `"cuda"` back end.

The library chooses its kernels when a call runs, from the batch and the card, so one compiled
program and one prepared key are valid on every GPU. Tests and benchmarks can force one of
`KERNELS`.
"""

import ctypes
import dataclasses
import functools

import jax
import numpy as np

from jaxfhe.backends import cuda_cmux, cuda_library
from jaxfhe.backends.base import Backend, require_key_shape
from jaxfhe.backends.cmux_steps import CmuxSteps
from jaxfhe.backends.cuda_library import Card
from jaxfhe.backends.timing import TimeModel
from jaxfhe.errors import OutOfMemoryError, UnsupportedParametersError
from jaxfhe.scheme.geometry import Geometry

KERNELS = (
    "general",
    "portable",
    "throughput",
    "half_sm",
    "one_sm",
    "two_sms",
    "four_sms",
    "eight_sms",
)

# Kernels round differently, so reproducible results all come from one: the first of these that can
# run the rotation on the card. Each has the best rate for large batches of those that are left.
# Multi-bit rotations pass over the first, with which a narrow level would take far longer.
_REPRODUCIBLE_KERNELS = ("throughput", "one_sm", "portable", "general")

# The rest of a level (linear combinations, keyswitch and extraction), measured on an H100.
_GLUE_SECONDS = 22e-6
_GLUE_ROW_SECONDS = 0.14e-6

# Dispatching a compiled program, and waking up when it is done.
_CALL_SECONDS = 0.15e-3

# Gathering a level's results on every device: a launch, then 16 kB a row over NVLink. These two
# are estimates from the link's published rate, not measurements.
_GATHER_SECONDS = 30e-6
_GATHER_ROW_SECONDS = 0.1e-6


class CudaBackend(Backend):
    """Calls the kernels in `ffi/cuda` to rotate, and leaves the keyswitch's product to XLA."""

    def check(self, geometry: Geometry, device: jax.Device) -> None:
        _fields(geometry)
        cuda_library.check_device(device)

    def prepare_key(self, geometry: Geometry, key: np.ndarray, device: jax.Device) -> jax.Array:
        """The key in the Fourier domain."""
        self.check(geometry, device)
        return jax.device_put(_transform_key(geometry, key), device)

    def blind_rotate(
        self,
        geometry: Geometry,
        key: jax.Array,
        lwe: jax.Array,
        tables: jax.Array,
        *,
        kernel: str = "auto",
    ) -> jax.Array:
        rows, fields = lwe.shape[0], _fields(geometry)
        shape = rows, geometry.glwe_dimension + 1, geometry.polynomial_size
        scratch_bytes = cuda_library.load().jaxfhe_cuda_scratch_bytes(fields, rows)
        results = (
            jax.ShapeDtypeStruct(shape, np.uint32),
            jax.ShapeDtypeStruct((scratch_bytes,), np.uint8),
        )
        accumulators, _scratch = jax.ffi.ffi_call(cuda_library.HANDLER, results)(
            key, lwe, tables, geometry=np.array(fields, np.int32), kernel=kernel
        )
        return accumulators

    def cmux_steps(self, polynomial_size: int) -> type[CmuxSteps]:
        has_kernels = polynomial_size == cuda_cmux.POLYNOMIAL_SIZE
        return cuda_cmux.CudaCmuxSteps if has_kernels else CmuxSteps

    def blind_rotate_reproducibly(
        self, geometry: Geometry, key: jax.Array, lwe: jax.Array, tables: jax.Array
    ) -> jax.Array:
        kernel = reproducible_kernel(geometry, cuda_library.first_card())
        return self.blind_rotate(geometry, key, lwe, tables, kernel=kernel)

    def time_model(self, geometry: Geometry) -> TimeModel:
        return CudaTimeModel(geometry)

    def tape_widths(self) -> tuple[int, ...]:
        """About one wave of each of the kernels, and then two waves of the widest."""
        multiprocessors = cuda_library.first_card().multiprocessors
        return tuple(sorted({8, 32, 64, 128, *(rows * multiprocessors for rows in (4, 8, 16))}))

    def tape_store_bytes(self, device_bytes: int) -> int:
        """A GPU's store is not zeroed, so a large one costs no time."""
        return device_bytes // 32


CUDA = CudaBackend(
    name="cuda",
    platform="cuda",
    device_platform="gpu",
    if_no_device=(
        "It needs an NVIDIA GPU and JAX's CUDA build (pip install 'jaxfhe[cuda13]'); "
        "`python -m jaxfhe` says what is missing. Or pass backend='cpu'."
    ),
    # An H100 rotates up to 1,056 rows at a time, and 16 such waves hide the start of a launch.
    device_rows=16 * 1056,
    store_bytes=6 << 30,
    launch_blocks=3.5,
    # Unrolled launches need no loop and no branch, so a GPU runs them as one graph.
    unrolled_launches=24,
    idle_lanes_are_free=True,
    compile_slack=0.0,
    # XLA spends most of a second tuning each new shape of product, and a short product only waits
    # for the key anyway.
    product_heights=(16, 64, 256, 1024),
    scalars_saved_together=16,
    # With cuBLAS and no tuning, the launches compile ten times as fast and run about as fast.
    # The two go together: Triton's untuned int8 product has given wrong sums on an H100.
    eager_options=(("xla_gpu_enable_triton_gemm", False), ("xla_gpu_autotune_level", 0)),
)


@dataclasses.dataclass(frozen=True)
class CudaTimeModel(TimeModel):
    """The time on an NVIDIA card, built from an H100's measured time for one wave of each kernel.

    Another card's count of multiprocessors and clusters is allowed for, but not their speed.

    Attributes:
        card: The card to price, which need not be present. `None` stands for this process's first
            GPU, or an H100 if it has none.
        is_reproducible: Whether every batch goes to the `reproducible_kernel`.
    """

    card: Card | None = None
    is_reproducible: bool = dataclasses.field(default=False, kw_only=True)

    def reproducibly(self) -> TimeModel:
        return dataclasses.replace(self, is_reproducible=True)

    def rotation_seconds(self, rows: int, kernel: str = "auto") -> float:
        """The time of one `blind_rotate` call."""
        card = self.card or cuda_library.first_card()
        if self.is_reproducible and kernel == "auto":
            kernel = reproducible_kernel(self.geometry, card)
        planned = _planned_seconds(self.geometry, rows, card, kernel)
        if planned < 0:
            raise ValueError(f"No kernel {kernel!r} serves these parameters on this GPU.")
        return planned

    def device_seconds(self, rows: int) -> float:
        return self.rotation_seconds(rows) + _GLUE_SECONDS + _GLUE_ROW_SECONDS * rows

    @property
    def busy_transform_seconds(self) -> float:
        if self.geometry.polynomial_size != cuda_cmux.POLYNOMIAL_SIZE:
            return super().busy_transform_seconds
        return (
            cuda_cmux.TRANSFORM_SECONDS / (self.card or cuda_library.first_card()).multiprocessors
        )

    def transform_seconds(self, tasks: int, transforms: int) -> float:
        """Each multiprocessor takes one task at a time."""
        idle = -tasks % (self.card or cuda_library.first_card()).multiprocessors
        return cuda_cmux.LAUNCH_SECONDS + super().transform_seconds(tasks + idle, transforms)

    def gather_seconds(self, rows: int) -> float:
        return _GATHER_SECONDS + _GATHER_ROW_SECONDS * rows

    @property
    def call_seconds(self) -> float:
        return _CALL_SECONDS


def kernels(geometry: Geometry, card: Card) -> tuple[str, ...]:
    """Those of `KERNELS` that can run `geometry` on such a card."""
    return tuple(kernel for kernel in KERNELS if _planned_seconds(geometry, 1, card, kernel) >= 0)


def reproducible_kernel(geometry: Geometry, card: Card) -> str:
    """The one kernel that rotates every batch under `optimize_for("reproducibility")`."""
    options = _REPRODUCIBLE_KERNELS[geometry.grouping > 1 :]
    return next(kernel for kernel in options if kernel in kernels(geometry, card))


@functools.lru_cache(maxsize=4096)
def _planned_seconds(geometry: Geometry, rows: int, card: Card, kernel: str) -> float:
    """The library's time for the launches that it would choose; negative if there are none."""
    hopper = card.compute_capability == (9, 0)
    clusters = card.clusters_of_two, card.clusters_of_four, card.clusters_of_eight
    return cuda_library.planned_seconds()(
        _fields(geometry), rows, card.multiprocessors, hopper, *clusters, kernel.encode()
    )


def _transform_key(geometry: Geometry, key: np.ndarray) -> np.ndarray:
    """The prepared key's words. The host computes them, as only it has extended precision."""
    require_key_shape(geometry, key)
    fields, key = _fields(geometry), np.require(key, requirements=["C", "ALIGNED"])
    native = cuda_library.load()
    prepared = np.empty(native.jaxfhe_cuda_key_bytes(fields) // 4, np.uint32)
    if not native.jaxfhe_cuda_prepare_key(fields, key.ctypes.data, prepared.ctypes.data):
        raise OutOfMemoryError("The host ran out of memory or threads while preparing a key.")
    return prepared


def _fields(geometry: Geometry) -> ctypes.Array[ctypes.c_int32]:
    """The geometry as the library takes it, once it is known to be supported."""
    size, most_levels = geometry.polynomial_size, 32 // max(geometry.base_log, 1)
    limits = (
        ("lwe_dimension", geometry.lwe_dimension, range(1, 2**16 + 1), "from 1 to 65,536"),
        ("glwe_dimension", geometry.glwe_dimension, range(1, 5), "from 1 to 4"),
        ("polynomial_size", size, [2**log for log in range(8, 14)], "2**8, 2**9, ... or 2**13"),
        ("pbs_base_log", geometry.base_log, range(1, 33), "from 1 to 32"),
        ("pbs_level", geometry.levels, range(1, most_levels + 1), "from 1 to 32 / pbs_base_log"),
        (
            "grouping_factor",
            geometry.grouping,
            [factor for factor in range(1, 5) if geometry.lwe_dimension % factor == 0],
            "from 1 to 4 and divide lwe_dimension",
        ),
    )
    for field, value, supported, wanted in limits:
        if value not in supported:
            raise UnsupportedParametersError(
                f"The CUDA kernels need {field} to be {wanted}, not {value}. "
                'Choose other parameters, or the much slower backend="xla".'
            )
    return cuda_library.GeometryFields(*dataclasses.astuple(geometry))

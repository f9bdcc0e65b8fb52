"""The `"cpu"` back end: vectorised kernels that run on XLA's thread pool."""

import ctypes
import dataclasses
import functools
import math
import os

import jax
import numpy as np
import psutil

from jaxfhe.backends import library
from jaxfhe.backends.base import Backend, require_key_shape
from jaxfhe.backends.timing import CPU_GLUE_SHARE, TimeModel
from jaxfhe.errors import BackendUnavailableError, OutOfMemoryError, UnsupportedParametersError
from jaxfhe.scheme.geometry import Geometry

_HANDLERS = ("jaxfhe_cpu_transform_key", "jaxfhe_cpu_blind_rotate", "jaxfhe_cpu_limb_product")

_ROWS_PER_PART = 8  # That a thread rotates on one pass over the key; kRowsPerPart in C++.
_MIN_PAIRED_SIZE = 2048  # From this polynomial size, two threads share a row; kMinPairedSize.
_PAIR_GAIN = 1.5  # How much faster two threads on one row are than one.
_GGSW_FETCH_STEPS = 0.1  # The wait for a GGSW to come from memory, in steps of one row.
_KEYSWITCH_FETCH_ROWS = 0.2  # A level's wait for the keyswitch key, in rotations of one row.
_HYPERTHREADING_GAIN = 1.25  # How much faster two threads on one core are than one.


@functools.cache
def _library() -> ctypes.CDLL:
    native = library.load("cpu")
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(native, name)), platform="cpu")
    native.jaxfhe_cpu_supports.restype = ctypes.c_bool
    native.jaxfhe_cpu_step_seconds.restype = ctypes.c_double
    native.jaxfhe_cpu_shared_phases.restype = ctypes.c_int64
    return native


def instruction_sets() -> tuple[str, ...]:
    """The code paths that this processor can run, best first."""
    names = ("avx512", "avx2", "portable")
    return tuple(name for name in names if _library().jaxfhe_cpu_supports(name.encode()))


def shared_phases() -> int:
    """How many phases of rotations, two to a step, this process has divided between two threads."""
    return _library().jaxfhe_cpu_shared_phases()


class CpuBackend(Backend):
    """Calls the kernels in `ffi/cpu`.

    `instructions`, one of `instruction_sets()`, forces a code path. By default the best is chosen
    when the call runs, so a compiled program is valid on any processor.
    """

    def check(self, geometry: Geometry, device: jax.Device) -> None:
        if not self.runs_on(device):
            raise BackendUnavailableError(
                f'The "cpu" back end cannot run on {device}. Choose one of jax.devices("cpu"), '
                "or leave the back end out to get the device's own."
            )
        _check_geometry(geometry)
        _library()

    def prepare_key(self, geometry: Geometry, key: np.ndarray, device: jax.Device) -> jax.Array:
        """The key in the Fourier domain."""
        self.check(geometry, device)
        require_key_shape(geometry, key)
        words = np.ascontiguousarray(key).reshape(geometry.steps, -1).view(np.uint32)
        return _transform_key(geometry, jax.device_put(words, device))

    def blind_rotate(
        self,
        geometry: Geometry,
        key: jax.Array,
        lwe: jax.Array,
        tables: jax.Array,
        *,
        instructions: str = "best",
    ) -> jax.Array:
        _library()
        shape = (lwe.shape[0], geometry.glwe_dimension + 1, geometry.polynomial_size)
        return jax.ffi.ffi_call("jaxfhe_cpu_blind_rotate", jax.ShapeDtypeStruct(shape, np.uint32))(
            key, lwe, tables, geometry=_attribute(geometry), instructions=instructions
        )

    def limb_product(
        self, digits: jax.Array, limbs: jax.Array, *, instructions: str = "best"
    ) -> jax.Array:
        """Needs digits from -64 to 64, as a keyswitch's are."""
        _library()
        result = jax.ShapeDtypeStruct((digits.shape[0], limbs.shape[0]), np.int32)
        return jax.ffi.ffi_call("jaxfhe_cpu_limb_product", result)(
            digits, limbs, instructions=instructions
        )

    def time_model(self, geometry: Geometry) -> TimeModel:
        return CpuTimeModel(geometry)

    def tape_widths(self) -> tuple[int, ...]:
        """From one row, through a row for each thread, to enough to keep them all busy."""
        widths = {1, 2, 4, 16, *(threads() * rows for rows in (1, 2, 8, 32))}
        return tuple(sorted(width for width in widths if width <= self.device_rows))


CPU = CpuBackend(
    name="cpu", platform="cpu", device_platform="cpu", if_no_device="Add 'cpu' to JAX_PLATFORMS."
)


@dataclasses.dataclass(frozen=True)
class CpuTimeModel(TimeModel):
    """The time on this machine's processors when they are otherwise idle.

    It is proportional to a single measured figure, so that a choice between circuits does not
    depend on how the measurement came out.
    """

    def device_seconds(self, rows: int) -> float:
        geometry = self.geometry
        rows_per_thread = math.ceil(rows / threads())
        parts = math.ceil(rows_per_thread / _ROWS_PER_PART)
        steps = (rows_per_thread + _KEYSWITCH_FETCH_ROWS) * geometry.steps
        steps += parts * geometry.ggsws * _GGSW_FETCH_STEPS
        slowdown = _slowdown(min(rows, threads()))
        if geometry.polynomial_size >= _MIN_PAIRED_SIZE and 2 * rows <= threads():
            # A pair that gains nothing parts.
            slowdown = min(slowdown, _slowdown(2 * rows) / _PAIR_GAIN)
        return steps * slowdown * _step_seconds(geometry) * (1 + CPU_GLUE_SHARE)


def _slowdown(busy_threads: int) -> float:
    """How much longer each thread takes than it would with a core to itself."""
    return max(1.0, busy_threads / _cores() / _HYPERTHREADING_GAIN)


def _check_geometry(geometry: Geometry) -> None:
    limits = (
        ("polynomial_size", geometry.polynomial_size, [2**log for log in range(8, 14)]),
        ("glwe_dimension", geometry.glwe_dimension, range(1, 5)),
        ("pbs_base_log", geometry.base_log, range(1, 33)),
        ("pbs_level", geometry.levels, range(1, 65)),
        ("grouping_factor", geometry.grouping, range(1, 5)),
    )
    for field, value, supported in limits:
        if value not in supported:
            raise UnsupportedParametersError(
                f"The CPU kernel needs a {field} from {supported[0]} to {supported[-1]}, not "
                f'{value}. Choose other parameters, or the much slower backend="xla".'
            )


@functools.partial(jax.jit, static_argnums=0)
def _transform_key(geometry: Geometry, words: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(words.shape, np.uint32)
    return jax.ffi.ffi_call("jaxfhe_cpu_transform_key", result)(
        words, geometry=_attribute(geometry)
    )


def _attribute(geometry: Geometry) -> dict[str, np.int64]:
    return {name: np.int64(value) for name, value in dataclasses.asdict(geometry).items()}


@functools.cache
def threads() -> int:
    """The processors that this process may use; XLA's pool has a thread for each."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _cores() -> int:
    return psutil.cpu_count(logical=False) or threads()


@functools.lru_cache(maxsize=64)
def _step_seconds(geometry: Geometry) -> float:
    """One thread's time for one step of one row, from a trial of a few milliseconds."""
    _check_geometry(geometry)
    measured = _library().jaxfhe_cpu_step_seconds(
        (ctypes.c_int64 * 6)(*dataclasses.astuple(geometry))
    )
    if measured < 0:
        raise OutOfMemoryError("There is too little memory left to time the CPU kernel.")
    return measured

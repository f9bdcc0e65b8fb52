"""The bindings of the CUDA library, and what it finds out about the cards."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxfhe.backends import library
from jaxfhe.errors import BackendUnavailableError

HANDLER = "jaxfhe_cuda_blind_rotate"
_AMPERE = 8  # The oldest major compute capability that the kernels are compiled for.
_FALLBACK = 'backend="xla" runs on any GPU that JAX can use, but is much slower.'
GeometryFields = ctypes.c_int32 * 6
"""A `Geometry` as the library takes it."""


@dataclasses.dataclass(frozen=True)
class Card:
    """What the CUDA driver says of a GPU.

    `shared_bytes` is the most that one block can have. The last three fields count the clusters of
    multiprocessors that Hopper's kernels can run at once. A small MIG slice may have none.
    """

    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    shared_bytes: int
    cooperative_launch: bool
    clusters_of_two: int = 0
    clusters_of_four: int = 0
    clusters_of_eight: int = 0


# The card that the kernels' times were measured on.
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 80 * 2**30, 227 * 2**10, True, 66, 30, 15)


class _DriverReport(ctypes.Structure):
    """Mirrors `Properties` in api.cc."""

    _fields_ = (
        ("driver_version", ctypes.c_int32),
        ("build_version", ctypes.c_int32),
        ("major", ctypes.c_int32),
        ("minor", ctypes.c_int32),
        ("multiprocessors", ctypes.c_int32),
        ("shared_bytes", ctypes.c_int32),
        ("cooperative", ctypes.c_int32),
        ("memory_bytes", ctypes.c_int64),
        ("clusters_of_two", ctypes.c_int32),
        ("clusters_of_four", ctypes.c_int32),
        ("clusters_of_eight", ctypes.c_int32),
    )


@functools.cache
def load() -> ctypes.CDLL:
    """The library, with its functions typed and its handler registered with XLA."""
    native = library.load("cuda")
    for name, result, arguments in (
        ("properties", ctypes.c_char_p, [ctypes.c_int, ctypes.POINTER(_DriverReport)]),
        ("probe", ctypes.c_char_p, [ctypes.c_int]),
        ("shared_bytes", ctypes.c_int, []),
        ("key_bytes", ctypes.c_int64, [GeometryFields]),
        ("scratch_bytes", ctypes.c_int64, [GeometryFields, ctypes.c_int64]),
        ("prepare_key", ctypes.c_bool, [GeometryFields, ctypes.c_void_p, ctypes.c_void_p]),
    ):
        function = getattr(native, f"jaxfhe_cuda_{name}")
        function.restype, function.argtypes = result, arguments
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(native[HANDLER]), platform="CUDA")
    return native


@functools.cache
def planned_seconds() -> Callable[..., float]:
    """`jaxfhe_cuda_seconds`. The CPU library has it, so a GPU can be priced without CUDA."""
    function = library.load("cpu").jaxfhe_cuda_seconds
    card: list[Any] = [ctypes.c_int, ctypes.c_bool, *[ctypes.c_int] * 3]
    function.restype = ctypes.c_double
    function.argtypes = [GeometryFields, ctypes.c_int64, *card, ctypes.c_char_p]
    return function


def _ask(function: Callable[..., bytes | None], device: jax.Device, *more: object) -> bytes | None:
    """Calls a function of the library that changes its thread's current device."""
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(function, device.local_hardware_id, *more).result()


@functools.cache
def describe(device: jax.Device) -> Card:
    """Describes one of this process's NVIDIA GPUs.

    Raises:
        BackendUnavailableError: It is something else, or the driver cannot serve this build.
    """
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        raise BackendUnavailableError(
            f'The "cuda" back end needs an NVIDIA GPU, not {device}. Choose one of '
            'jax.devices("cuda"), or leave the back end out to get the device\'s own.'
        )
    found = _DriverReport()
    error = _ask(load().jaxfhe_cuda_properties, device, found)
    if error == b"cudaErrorInsufficientDriver":
        raise _driver_too_old(found)
    if error:
        raise BackendUnavailableError(
            f"CUDA cannot describe {device}: {error.decode()}. See whether `nvidia-smi` works."
        )
    return Card(
        device.device_kind,
        (found.major, found.minor),
        found.multiprocessors,
        found.memory_bytes,
        found.shared_bytes,
        bool(found.cooperative),
        found.clusters_of_two,
        found.clusters_of_four,
        found.clusters_of_eight,
    )


def _driver_too_old(found: _DriverReport) -> BackendUnavailableError:
    built, driver = (
        f"{version // 1000}.{version % 1000 // 10}"
        for version in (found.build_version, found.driver_version)
    )
    return BackendUnavailableError(
        f"The CUDA kernels were built with CUDA {built}, but the NVIDIA driver only supports CUDA "
        f"{driver}. Upgrade the driver, or reinstall jaxfhe from source with an nvcc no newer than "
        f"it (12.8 at least). {_FALLBACK}"
    )


@functools.cache
def check_device(device: jax.Device) -> None:
    """Raises unless the kernels can run on `device`."""
    card = describe(device)
    major, minor = card.compute_capability
    if major < _AMPERE:
        raise BackendUnavailableError(
            f"The {card.name} has compute capability {major}.{minor}, but the CUDA kernels need "
            f"8.0 (Ampere) or later. {_FALLBACK}"
        )
    if card.shared_bytes < (needed := load().jaxfhe_cuda_shared_bytes()):
        raise BackendUnavailableError(
            f"The {card.name} gives a block {card.shared_bytes // 1024} KiB of shared memory, but "
            f"the CUDA kernels need {needed // 1024} KiB. {_FALLBACK}"
        )
    if not card.cooperative_launch:
        raise BackendUnavailableError(
            f"The {card.name} is set up without cooperative launches, which the CUDA kernels "
            f"need. {_FALLBACK}"
        )
    error = _ask(load().jaxfhe_cuda_probe, device)
    if error == b"cudaErrorUnsupportedPtxVersion":
        found = _DriverReport()
        _ask(load().jaxfhe_cuda_properties, device, found)
        raise _driver_too_old(found)
    if error:
        raise BackendUnavailableError(
            f"The {card.name} cannot load the CUDA kernels: {error.decode()}. Reinstall jaxfhe "
            f"from source on this machine. {_FALLBACK}"
        )


@functools.cache
def first_card() -> Card:
    """This process's first GPU, or an H100 if it has none.

    Chips of one model differ in their clusters, and hosts that run one program must plan it alike.
    So with several hosts, the counts are those that such a card usually has.
    """
    try:
        card = describe(jax.local_devices(backend="cuda")[0])
    except RuntimeError:  # JAX has no CUDA back end
        return H100
    if jax.process_count() == 1:
        return card
    two, four, eight = (
        count * card.multiprocessors // H100.multiprocessors
        for count in (H100.clusters_of_two, H100.clusters_of_four, H100.clusters_of_eight)
    )
    return dataclasses.replace(
        card, clusters_of_two=two, clusters_of_four=four, clusters_of_eight=eight
    )

"""Finds and loads the native libraries, and refuses one that does not suit jaxfhe or JAX."""

import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import jax

from jaxfhe.errors import BackendUnavailableError

INTERFACE_VERSION = 3
"""What a library must report. `ffi/interface.h` says when to raise it."""

_HOW_TO_BUILD = {
    "cpu": "Install jaxfhe with `pip install .`, or run `make build` in a checkout",
    "cuda": (
        "They are built only where nvcc works. Reinstall jaxfhe with `JAXFHE_CUDA=ON pip "
        "install .` and nvcc on PATH, or with JAXFHE_CUDA=FETCH to have pip fetch nvcc; in a "
        "checkout, run `make build`"
    ),
}
_FALLBACK = 'backend="xla" needs no native library, but is much slower.'


@functools.cache
def load(backend: str) -> ctypes.CDLL:
    """The library of the `"cpu"` or `"cuda"` back end, whose handlers are safe to register.

    Raises:
        BackendUnavailableError: It was not built, does not load, was built from other sources, or
            this JAX cannot use it.
    """
    name = f"libjaxfhe_{backend}.so"
    path = next((folder / name for folder in _folders() if (folder / name).is_file()), None)
    if path is None:
        raise BackendUnavailableError(
            f"The {backend} kernels are missing: there is no {name} in {_folders()[0]}. "
            f"{_HOW_TO_BUILD[backend]}. {_FALLBACK}"
        )
    try:
        library = ctypes.CDLL(str(path))
        _require_interface(library, backend, path)
        built = library.jaxfhe_ffi_api_minor()
        handler = library[f"jaxfhe_{backend}_blind_rotate"]
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(
            f"The {backend} kernels do not load: {error}. "
            f"Reinstall jaxfhe from source on this machine. {_FALLBACK}"
        ) from error
    # Registering a handler of a newer API would stop the whole of JAX's back end from starting.
    if built > (installed := _ffi_api_minor()):
        raise BackendUnavailableError(
            f"The {backend} kernels were built for XLA's FFI 0.{built}, but JAX "
            f"{jax.__version__} has 0.{installed}. Upgrade JAX, or reinstall jaxfhe without "
            f"--no-build-isolation. {_FALLBACK}"
        )
    if refusal := _refusal(f"trial of {path}", handler):
        raise BackendUnavailableError(
            f"The {backend} kernels were built for XLA's FFI 0.{built}, which JAX "
            f"{jax.__version__} no longer accepts. Upgrade jaxfhe, or rebuild it for this JAX with "
            f"`pip install --no-build-isolation .`. {_FALLBACK} XLA said: {refusal}"
        )
    return library


def _require_interface(library: ctypes.CDLL, backend: str, path: Path) -> None:
    """Raises if the library is left over from another version of jaxfhe."""
    # The libraries of jaxfhe 0.1.0 report no version.
    found = getattr(library, "jaxfhe_interface_version", lambda: 0)()
    if found != INTERFACE_VERSION:
        raise BackendUnavailableError(
            f"The {backend} kernels in {path} were built from another version of jaxfhe: they have "
            f"interface {found}, but this code needs {INTERFACE_VERSION}. Rebuild them with "
            f"`make build` in a checkout, or reinstall jaxfhe. {_FALLBACK}"
        )


def _refusal(name: str, handler: Any) -> str | None:
    """Why XLA refuses a handler, if it does. No header states the oldest version that it accepts.

    The handler is registered for the CPU, under a name that nothing calls. That back end is started
    first, or JAX would put the registration off until it starts, and then fail to start.
    """
    try:
        jax.devices("cpu")
    except (RuntimeError, AssertionError):  # JAX_PLATFORMS leaves no CPU back end to ask.
        return None
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return None


def _folders() -> list[Path]:
    """Beside this file; else where pip put them, as a checkout can hide the installed package."""
    installed = importlib.metadata.distributions(name="jaxfhe")
    return [
        Path(__file__).parent,
        *(Path(str(d.locate_file("jaxfhe/backends"))) for d in installed),
    ]


def _ffi_api_minor() -> int:
    """The FFI version of the installed jaxlib, which only its C header states."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    (minor,) = re.findall(r"#define XLA_FFI_API_MINOR (\d+)", header)
    return int(minor)

"""`PackedArray`: the small form that `compress` gives an encrypted array, for storing or sending.

Many blocks become the coefficients of one GLWE ciphertext, so they share one mask, and only the top
bits of each word are kept. The array records which coefficient each of its elements begins at.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfhe._jax import runtime
from jaxfhe._jax.tracing import is_concrete, is_readable, is_traced
from jaxfhe.data import host_values, tags
from jaxfhe.data.dtypes import DType
from jaxfhe.errors import KeyMismatchError
from jaxfhe.params import Parameters


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedArray:
    """An encrypted array at a small fraction of its size, which nothing can compute on.

    The client decrypts it as it is, and a server brings it back with `decompress`. Slice it along
    its first axis to bring back, or to send, only a part. It is a pytree that can cross `jit`, but
    its elements share their masks, so `vmap` and `scan` cannot run along its axes.

    Attributes:
        dtype: The type of the values.
    """

    # The array's shape is `(*outer, *inner)`. The outer axes are those that a `vmap` or `scan`
    # around `compress` added, and each index of them has masks of its own.
    _masks: Any  # (*outer, glwes, k, N); k is 0 in simulation
    _bodies: Any  # (*outer, *inner, blocks)
    _places: Any  # int32 (*outer, *inner): glwe * N + coefficient, of each element's first block
    _tag: Any  # uint32 (*outer, *inner, 2)
    dtype: DType
    _bits: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the clear array."""
        return tuple(self._places.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the ciphertext in memory. A file has no spare bits, and is smaller."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (self._masks, self._bodies))

    @property
    def key_id(self) -> str | None:
        """The `key_id` of the key that this belongs to; `None` if it is empty."""
        return tags.concrete_key_id(self._tag)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A packed scalar has no length, and cannot be sliced or iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator["PackedArray"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "PackedArray":
        """Selects along the first axis, by an integer, a slice or an array of indices.

        Outside a trace, the masks that no selected element needs are dropped. A traced index is
        clamped, as in JAX.
        """
        self._check_layout()
        if isinstance(index, tuple) or index is None or index is Ellipsis:
            raise IndexError("A packed array is indexed along its first axis only. Decompress it.")
        length = len(self)
        if any(map(is_concrete, jax.tree.leaves(self))):
            runtime.refuse_fork()
        if not is_traced(index):
            host_values.as_native(index)  # refuses a masked index
            index = np.arange(length, dtype=np.int32)[index]

        def select(leaf: Any) -> Any:
            return (jnp.asarray(leaf) if is_traced(index) else leaf)[index]

        part = dataclasses.replace(
            self,
            _masks=select(self._masks) if self._outer else self._masks,
            _bodies=select(self._bodies),
            _places=select(self._places),
            _tag=select(self._tag),
        )
        return part._trimmed() if not self._outer and is_readable(part._places) else part

    def __bool__(self) -> NoReturn:
        raise TypeError("A packed array has no truth value without the client key. Decrypt it.")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A packed array cannot become a clear one. Call client.decrypt(x).")

    def __repr__(self) -> str:
        # JAX also builds pytrees around things that are not arrays, such as axis numbers.
        if len(getattr(self._masks, "shape", ())) < 3:
            return f"PackedArray({self.dtype}[{self._masks!r}])"
        warning = ", SIMULATED: hides nothing" if self._simulated else ""
        return f"PackedArray({self.dtype}{list(self.shape)}{warning})"

    @property
    def _outer(self) -> tuple[int, ...]:
        return tuple(self._masks.shape[:-3])

    @property
    def _simulated(self) -> bool:
        return self._masks.shape[-2] == 0

    @property
    def _packing(self) -> tuple[int, ...]:
        """The GLWE dimension, polynomial size and bits kept."""
        return (*self._masks.shape[-2:], self._bits)

    def _block_places(self) -> Any:
        """Where each block is among the coefficients, `(*shape, blocks)`."""
        offsets = np.arange(self.dtype.blocks, dtype=np.int32).reshape((1,) * self.ndim + (-1,))
        return self._places[..., None] + offsets

    def _trimmed(self) -> "PackedArray":
        """The same array without the GLWEs that hold none of its blocks."""
        size, places = self._masks.shape[-1], runtime.fetch(self._places)
        used = np.unique(runtime.fetch(self._block_places()) // size)
        # An element that straddles GLWEs still does afterwards: neighbours stay neighbours.
        places = np.searchsorted(used, places // size) * size + places % size
        return dataclasses.replace(
            self, _masks=self._masks[used], _places=np.asarray(places, np.int32)
        )

    def _on_host(self) -> "PackedArray":
        """The same array as NumPy leaves, with no outer axes."""
        self._check_layout()
        host = jax.tree.map(runtime.fetch, self)
        outer, (glwes, polys, size) = host._outer, host._masks.shape[-3:]
        if ((host._places < 0) | (host._places + self.dtype.blocks > glwes * size)).any():
            raise self._cut_apart()
        starts = np.arange(math.prod(outer), dtype=np.int32) * np.int32(glwes * size)
        return dataclasses.replace(
            host,
            _masks=host._masks.reshape(math.prod(outer) * glwes, polys, size),
            _places=host._places + starts.reshape(outer + (1,) * (self.ndim - len(outer))),
        )

    def _cut_apart(self) -> TypeError:
        return TypeError(
            "vmap, scan and tree.map cannot run along the axes of a PackedArray, since its "
            "elements share their masks, and the leaves of this one no longer fit together. Move "
            "the vmap or scan inside the lifted function, as in lift(jax.vmap(f)), or decompress "
            "the array first. To take a part, slice it with x[start:stop]."
        )

    def _check_layout(self) -> None:
        if (
            len(self._masks.shape) < 3
            or self.shape[: len(self._outer)] != self._outer
            or self._bodies.shape != (*self.shape, self.dtype.blocks)
            or self._tag.shape != (*self.shape, 2)
        ):
            raise self._cut_apart()

    def _check_key(self, key_tag: Any, params: Parameters, simulated: bool) -> None:
        """Raises unless this belongs to the key, as far as can be told now."""
        self._check_layout()
        if self._simulated != simulated:
            data, key = ("real", "simulated") if simulated else ("simulated", "real")
            raise KeyMismatchError(
                f"This data is {data}, but the key is {key}. Use the key that compressed it."
            )
        if (own := params.compression) is None or self._packing != (
            0 if simulated else own.glwe_dimension,
            own.polynomial_size,
            own.storage_bits,
        ):
            raise KeyMismatchError(
                "This data was packed with other parameters than those of the key given. Use the "
                "key that compressed it."
            )
        tags.require(key_tag, self._tag)


jax.tree_util.register_dataclass(
    PackedArray,
    data_fields=["_masks", "_bodies", "_places", "_tag"],
    meta_fields=["dtype", "_bits"],
)


def joined(arrays: Sequence[PackedArray], axis: int | None) -> PackedArray:
    """`concatenate` for packed arrays. Each element keeps the mask that it had."""
    if is_traced(arrays):
        raise TypeError("Packed arrays cannot be concatenated under a trace. Do so outside jit.")
    first, hosts = arrays[0], [array._on_host() for array in arrays]
    for other in arrays:
        if other.dtype != first.dtype:
            raise TypeError(
                f"concatenate needs arrays of one type, but got {first.dtype} and {other.dtype}."
            )
        if other._packing != first._packing:
            raise KeyMismatchError(
                "concatenate got arrays of different keys: one simulated, or of other parameters."
            )
    tags.key_id(*(host._tag for host in hosts))
    starts = np.cumsum([0, *(math.prod(host._masks.shape[::2]) for host in hosts)])
    if starts[-1] > np.iinfo(np.int32).max:
        raise ValueError(
            f"A packed array holds at most 2**31 blocks, but these are {starts[-1]:,}."
        )
    places = np.concatenate([x._places + np.int32(n) for x, n in zip(hosts, starts)], axis)

    def along(leaves: list[np.ndarray]) -> np.ndarray:
        if axis is None:
            return np.concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves])
        return np.concatenate(leaves, axis % places.ndim)

    masks = np.concatenate([host._masks for host in hosts])
    bodies, tag = along([x._bodies for x in hosts]), along([x._tag for x in hosts])
    return PackedArray(masks, bodies, places, tag, first.dtype, first._bits)

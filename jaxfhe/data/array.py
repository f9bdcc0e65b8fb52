"""`EncryptedArray`, and what needs no key: indexing, reshaping, joining and updating."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jaxfhe._jax import runtime
from jaxfhe._jax.narrowing import may_be_cut, warn_of_cut
from jaxfhe.backends import memory
from jaxfhe.data import deferred, tags
from jaxfhe.data.ciphertexts import Encrypted
from jaxfhe.data.cleartext import Clear, clear_bits, clear_integers
from jaxfhe.data.dtypes import DType, float_type
from jaxfhe.data.lists import CompactList
from jaxfhe.data.packed import PackedArray, joined
from jaxfhe.errors import KeyMismatchError, UnsupportedOperationError
from jaxfhe.scheme import torus
from jaxfhe.scheme.randomness import Seed
from jaxfhe.scheme.seeded import Seeded, expand_lwes

_ARRAY_METHODS = frozenset(
    """all any argmax argmin argsort astype clip cumprod cumsum dot flatten max min prod ravel
    repeat sort squeeze sum swapaxes take""".split()  # noqa: SIM905
)


class _NeedsKeyError(UnsupportedOperationError, TypeError):
    """Something that only a key can do was asked of an array."""


def _inside_lift(what: str, function: str | None = None) -> str:
    """Says where an operation can run. Give `function` only if it has the very same results."""
    other = f", or call jaxfhe.integer.{function}(server, ...)" if function else ""
    return (
        f"`{what}` on an encrypted array needs the server key. Write it inside a function wrapped "
        f"in jaxfhe.lift{other}."
    )


def _needs_server_key(symbol: str, function: str | None = None) -> Callable[..., NoReturn]:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        is_same = function is not None and not self.dtype.is_float
        raise _NeedsKeyError(_inside_lift(symbol, function if is_same else None))

    return refuse


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EncryptedArray(Encrypted):
    """An immutable array of encrypted integers, bools or floats.

    It is a pytree whose leaves lead with the array's own axes, so `vmap`, `scan`, `pmap` and
    `device_put` treat it as they would the clear array. Make one with `ClientKey.encrypt`,
    `trivial` or `expand`, and compute on it with `lift` or `jaxfhe.integer`.

    Attributes:
        dtype: The type of the values.
    """

    _blocks: Any  # uint32 (*shape, blocks, words, 2), least significant digit first
    _tag: Any  # uint32 (*shape, 2)
    dtype: DType

    # The seed that the masks came from, which lets a file leave them out. It is not a field, so an
    # array that is derived from this one, and may have other masks, does not inherit it.
    _seed: ClassVar[Seed | None] = None

    # Set in place of the blocks and the tag, on a result that a fused function has yet to compute.
    _promise: ClassVar[deferred.Promise | None] = None

    # The scale of an array that was sent wide, which has one block for each value.
    _scale: ClassVar[int | None] = None

    @classmethod
    def _promised(cls, promise: deferred.Promise, dtype: DType) -> "EncryptedArray":
        array = object.__new__(cls)
        vars(array).update(dtype=dtype, _promise=promise)
        return array

    @classmethod
    def _from_seed(
        cls, seed: Seed, bodies: np.ndarray, dimension: int, tag: np.ndarray, *fields: Any
    ) -> "EncryptedArray":
        """Expands bodies, uint64 `(*shape, blocks)`, and remembers the seed for storage.

        `fields` are the class's own, from `dtype` on.
        """
        blocks = torus.split(expand_lwes(Seeded(seed, bodies), dimension))
        array = runtime.put(cls(blocks, tags.repeated(tag, bodies.shape[:-1]), *fields))
        object.__setattr__(array, "_seed", seed)
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the clear array."""
        promise = self._promise
        return tuple(self._tag.shape[:-1]) if promise is None else promise.type.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the ciphertext in memory."""
        return 4 * math.prod(self._blocks.shape)

    @property
    def T(self) -> "EncryptedArray":
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def at(self) -> "_Updater":
        """`x.at[i].set(y)` is a copy of `x` with `y` at the clear index `i`."""
        return _Updater(self)

    def reshape(self, *shape: Any) -> "EncryptedArray":
        """The same elements in a new shape, as in NumPy."""
        new = _stand_in(self.shape).reshape(*shape).shape
        if (promised := deferred.rearranged(lambda x: x.reshape(new), self)) is not None:
            return promised
        return self._map(lambda leaf: leaf.reshape(new + leaf.shape[self.ndim :]))

    def transpose(self, *axes: Any) -> "EncryptedArray":
        """The same elements with the axes permuted, as in NumPy."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = normalize_axis_tuple(range(self.ndim)[::-1] if given is None else given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"The axes {given} do not permute those of shape {self.shape}.")
        if (promised := deferred.rearranged(lambda x: x.transpose(order), self)) is not None:
            return promised
        return self._map(lambda leaf: leaf.transpose(*order, *range(self.ndim, leaf.ndim)))

    def __getitem__(self, index: Any) -> "EncryptedArray":
        """Selects by a clear index, as in NumPy. A traced one is clamped, as in JAX."""
        promised = deferred.rearranged(lambda x: x[self._index(index)[0]], self)
        return super().__getitem__(index) if promised is None else promised

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An encrypted scalar has no length, and cannot be iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator["EncryptedArray"]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("Encrypted arrays are immutable. Write `x = x.at[i].set(y)`.")

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if name in _ARRAY_METHODS:
                raise AttributeError(_inside_lift(f".{name}()"))
            if name in ("_blocks", "_tag"):
                self._redeem()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        self._redeem()
        return vars(self)

    def _redeem(self) -> None:
        """Makes a promised array an ordinary one, by computing it if need be."""
        if (promise := self._promise) is not None:
            computed = promise.array()
            vars(self).update(_blocks=computed._blocks, _tag=computed._tag)
            vars(self).pop("_promise", None)

    def _is_promised_by(self, key_tag: Any) -> bool:
        promise = self._promise
        return promise is not None and promise.key_tag is key_tag

    def __repr__(self) -> str:
        return self._describe(str(self.dtype))

    def __bool__(self) -> NoReturn:
        raise _NeedsKeyError(
            "An encrypted value has no truth value without the client key. To choose by it, use "
            "jnp.where inside jaxfhe.lift, or jaxfhe.integer.select; to see it, client.decrypt(x)."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _NeedsKeyError(
            "An encrypted array cannot become a clear array or number without the client key. "
            "Call client.decrypt(x) for its values, or compute on it inside jaxfhe.lift."
        )

    __int__ = __index__ = __float__ = __array__
    __add__ = __radd__ = _needs_server_key("+", "add")
    __sub__ = __rsub__ = _needs_server_key("-", "sub")
    __mul__ = __rmul__ = _needs_server_key("*", "mul")
    __matmul__ = __rmatmul__ = _needs_server_key("@")
    __pow__ = __rpow__ = _needs_server_key("**")
    __truediv__ = __rtruediv__ = _needs_server_key("/")
    __floordiv__ = __rfloordiv__ = _needs_server_key("//")
    __mod__ = __rmod__ = _needs_server_key("%")
    __and__ = __rand__ = _needs_server_key("&", "bitwise_and")
    __or__ = __ror__ = _needs_server_key("|", "bitwise_or")
    __xor__ = __rxor__ = _needs_server_key("^", "bitwise_xor")
    __lshift__ = __rlshift__ = _needs_server_key("<<", "shift_left")
    __rshift__ = __rrshift__ = _needs_server_key(">>", "shift_right")
    __neg__ = _needs_server_key("-", "neg")
    __abs__ = _needs_server_key("abs", "abs")
    __invert__ = _needs_server_key("~", "bitwise_not")
    __lt__ = _needs_server_key("<", "lt")
    __le__ = _needs_server_key("<=", "le")
    __gt__ = _needs_server_key(">", "gt")
    __ge__ = _needs_server_key(">=", "ge")
    __eq__ = _needs_server_key("==", "eq")
    __ne__ = _needs_server_key("!=", "ne")
    __hash__ = object.__hash__

    @property
    def _words(self) -> Any:
        return self._blocks

    @property
    def _dimension(self) -> int:
        promise = self._promise
        return (self._blocks.shape[-2] if promise is None else promise.words) - 1

    def _require_room(self, elements: int) -> None:
        if (promise := self._promise) is None:
            super()._require_room(elements)
        else:
            memory.require_beside(promise.key_tag, 8 * elements * self.dtype.blocks * promise.words)

    def _core_shape(self) -> tuple[int | None, ...]:
        return self.dtype.blocks, None


jax.tree_util.register_dataclass(
    EncryptedArray, data_fields=["_blocks", "_tag"], meta_fields=["dtype"]
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Updater:
    array: EncryptedArray
    index: Any = None

    def __getitem__(self, index: Any) -> "_Updater":
        return _Updater(self.array, index)

    add, subtract, multiply, min, max = (
        _needs_server_key(f".at[...].{name}()")
        for name in ("add", "subtract", "multiply", "min", "max")
    )

    def set(self, values: Any) -> EncryptedArray:
        """`values` has the array's type and broadcasts. Clear ones are written unhidden."""
        runtime.refuse_fork()
        array = self.array
        if not isinstance(values, EncryptedArray):
            operand = trivial_operand(values, array.dtype)
            if may_be_cut(values) and (array.dtype.bits > 32 or array.dtype.is_bool):
                warn_of_cut(f"at[...].set got a traced 32-bit array for {array.dtype} elements.")
            array._require_room(math.prod(operand.shape))
            blocks = trivial_blocks(operand, array._dimension + 1)
            untagged = jnp.zeros((*blocks.shape[:-3], 2), np.uint32)
            values = EncryptedArray(blocks, untagged, array.dtype)
        if (promised := deferred.rearranged(self._set_in_numpy, array, values)) is not None:
            return promised
        _check_alike([array, values], "at[...].set")
        index, shape = array._index(self.index)
        spare = max(values.ndim - len(shape), 0)
        if any(n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1] + (1,) * spare)):
            raise ValueError(f"Cannot set elements of shape {shape} to shape {values.shape}.")
        array._require_room(max(array.size, math.prod(shape)))

        def update(old: Any, new: Any) -> jax.Array:
            core = old.shape[array.ndim :]
            new = jnp.broadcast_to(new.reshape(new.shape[spare:]), shape + core)
            return jnp.asarray(old).at[index + (slice(None),) * len(core)].set(new)

        tag = update(array._tag, values._tag)
        # What had no key of its own takes that of the element it replaces.
        tag = jnp.where((tag == 0).all(axis=-1, keepdims=True), array._tag, tag)
        return dataclasses.replace(array, _blocks=update(array._blocks, values._blocks), _tag=tag)

    def _set_in_numpy(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = old.copy()
        result[self.array._index(self.index)[0]] = new
        return result


def stack(arrays: Iterable[EncryptedArray], axis: int = 0) -> EncryptedArray:
    """Joins arrays of one type and shape along a new axis, as in NumPy. Needs no key."""
    arrays = list(arrays)
    if (promised := deferred.rearranged(lambda *xs: np.stack(xs, axis), *arrays)) is not None:
        return promised
    arrays = _check_alike(arrays, "stack")
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"stack needs arrays of one shape, but got {sorted(shapes)}.")
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    arrays[0]._require_room(len(arrays) * arrays[0].size)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *arrays)


def concatenate(arrays: Iterable[Any], axis: int | None = 0) -> Any:
    """Joins arrays of one type along an existing axis, as in NumPy. Needs no key.

    They are all `EncryptedArray`s, or all `PackedArray`s. So a table that is too large to encrypt
    at once can be compressed a page at a time. Packed arrays are joined on the host, outside `jit`.
    """
    arrays = list(arrays)
    if arrays and all(isinstance(array, PackedArray) for array in arrays):
        return joined(arrays, axis)
    if (promised := deferred.rearranged(lambda *xs: np.concatenate(xs, axis), *arrays)) is not None:
        return promised
    arrays = _check_alike(arrays, "concatenate")
    if axis is None:
        return concatenate([array.reshape(-1) for array in arrays])
    shapes = [array.shape for array in arrays]
    if not all(shapes):
        raise ValueError("Scalars have no axis to concatenate along. Use stack.")
    axis = normalize_axis_index(axis, arrays[0].ndim)
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(
            f"concatenate needs shapes that differ only along axis {axis}, but got {shapes}."
        )
    arrays[0]._require_room(sum(array.size for array in arrays))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *arrays)


def trivial_operand(values: Any, dtype: Any) -> Clear:
    """Checks clear values that are to become trivial ciphertexts, which hide nothing."""
    if floats := float_type(dtype):
        return clear_bits(values, floats)
    operand = clear_integers(values, dtype)
    is_narrow = isinstance(values, jax.core.Tracer) and values.dtype.itemsize < 8
    if is_narrow and operand.dtype.bits >= 64 and not jax.enable_x64.value:
        raise widening_error(values, operand.dtype)
    return operand


def widening_error(values: Any, dtype: DType) -> TypeError:
    """The refusal to widen traced values that may have been cut."""
    return TypeError(
        f"A traced {jnp.asarray(values).dtype} would be widened to {dtype} here, but with 64-bit "
        "mode off JAX may already have cut it from 64 bits. Pass jaxfhe.clear(values) as the "
        "argument, or call jaxfhe.clear on the tracer if it really is that narrow."
    )


def trivial_blocks(operand: Clear, words: int) -> jax.Array:
    """Clear values as blocks with no mask and no noise, uint32 `(*shape, blocks, words, 2)`."""
    bodies = torus.widen(operand._digits()[..., None] << torus.SCALE_LOG2)
    return jnp.pad(bodies, [(0, 0)] * (operand.ndim + 1) + [(words - 1, 0), (0, 0)])


def _stand_in(shape: tuple[int, ...]) -> np.ndarray:
    """An array of that shape that takes no memory, for NumPy to check arguments against."""
    return np.broadcast_to(False, shape)


def _not_an_array(given: Any, call: str) -> TypeError:
    if isinstance(given, CompactList):
        advice = (
            "Turn lists into arrays with jaxfhe.expand(server, lists), or join lists of one layout "
            "along a new axis of senders with CompactList.stack(lists)."
        )
    elif not isinstance(given, PackedArray):
        advice = "Wrap clear values in jaxfhe.trivial(server, values)."
    elif call == "concatenate":
        advice = (
            "Packed arrays can be joined only with each other: jaxfhe.compress the others, or "
            "jaxfhe.decompress the packed ones."
        )
    else:
        advice = (
            "Stack the arrays before jaxfhe.compress or after jaxfhe.decompress, or join packed "
            "ones along an axis that they have with jaxfhe.concatenate."
        )
    return TypeError(f"{call} needs encrypted arrays, but got {type(given).__name__}. {advice}")


def _check_alike(given: Iterable[EncryptedArray], call: str) -> list[EncryptedArray]:
    runtime.refuse_fork()
    if not (arrays := list(given)):
        raise ValueError(f"{call} needs at least one array.")
    for array in arrays:
        if not isinstance(array, EncryptedArray):
            raise _not_an_array(array, call)
        array._check_layout()
        if array.dtype != arrays[0].dtype:
            raise TypeError(
                f"{call} needs arrays of one type, but got {arrays[0].dtype} and {array.dtype}. "
                "Convert first, with jaxfhe.integer.cast or with `astype` inside jaxfhe.lift."
            )
        if array._scale != arrays[0]._scale:
            raise TypeError(
                f"{call} cannot mix an array that was encrypted with `wide` and any values but "
                "those of the same scale. Convert it with jaxfhe.sanitize first."
            )
        if array._dimension != arrays[0]._dimension:
            raise KeyMismatchError(
                f"{call} got arrays under different keys: one simulated, or of other parameters."
            )
    tags.key_id(*(array._tag for array in arrays))
    return arrays

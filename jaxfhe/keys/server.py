"""The server key: everything needed to compute, and nothing needed to decrypt."""

import dataclasses
import math
import types
import weakref
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxfhe import backends
from jaxfhe._jax import internals, runtime
from jaxfhe._jax.narrowing import may_be_cut, warn_of_cut
from jaxfhe._jax.tracing import is_concrete, is_staging
from jaxfhe.backends import SIMULATION, Backend, memory
from jaxfhe.backends.evaluation import EvaluationKey, RotationKey
from jaxfhe.backends.library import INTERFACE_VERSION
from jaxfhe.data import tags
from jaxfhe.data.array import EncryptedArray, trivial_blocks, trivial_operand, widening_error
from jaxfhe.data.ciphertexts import Encrypted
from jaxfhe.errors import BackendUnavailableError, UnsupportedParametersError, warn
from jaxfhe.keys import material, parts, placement
from jaxfhe.keys.material import Material
from jaxfhe.keys.parts import Option, Recipes
from jaxfhe.params import Parameters, describe
from jaxfhe.scheme.seeded import Seeded

GOALS = ("auto", "latency", "throughput", "reproducibility")

# The keys that were already warned about. Each is known by its tag array, which stays the same
# object through `optimize_for` and `tree.map`.
_warned: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ServerKey:
    """The public evaluation key. It is a pytree: always pass it to `jit` as an argument.

    It computes on ciphertexts, and cannot decrypt them. A function that was compiled for one key
    serves every other key of the same parameters, options and back end.
    """

    # The rest of the package may read these five fields, and `_simulated`. For anything else it
    # calls `_admit`, `_require`, `_part` and `_parts_of`; files go through `_material` and
    # `_from_material`.
    _evaluation: EvaluationKey  # The two parts that every bootstrap reads.
    _tag: Any
    _goal: str = "auto"
    _mesh: Mesh | None = None  # The devices that `to` put the key on, if there are several.
    _spread: bool = False

    # The other parts in prepared form, and their names. Every call flattens the key, and JAX
    # flattens a tuple faster than a dict.
    _others: tuple[Any, ...] = ()
    _other_names: tuple[str, ...] = ()
    _seeded: material.Leaves = dataclasses.field(default_factory=dict)

    @property
    def params(self) -> Parameters:
        """The parameter set."""
        return self._evaluation.params

    @property
    def backend(self) -> str:
        """`"cuda"`, `"cpu"` (native), `"xla"` (pure JAX, any platform) or `"simulation"`."""
        return self._evaluation.backend.name

    @property
    def key_id(self) -> str | None:
        """Equal on all keys and data that belong together; `None` if it has no known owner."""
        return tags.concrete_key_id(self._tag)

    def optimize_for(self, goal: str) -> "ServerKey":
        """The same key, with a hint on which form of each algorithm to use.

        Args:
            goal: `"latency"` for the fewest levels of bootstraps that must run one after another,
                `"throughput"` for the fewest bootstraps in all, or `"auto"` for whichever is
                faster for each batch on the key's devices. Or `"reproducibility"`, for results
                whose bytes depend only on the key, the operands and the operation, on one back end
                and kind of device. That is about as fast as `"throughput"` for large batches.
        """
        if goal not in GOALS:
            raise ValueError(f"goal must be one of {GOALS}, but is {goal!r}.")

        def marked(part: Any) -> Any:
            if not isinstance(part, RotationKey):
                return part
            return dataclasses.replace(part, is_reproducible=goal == "reproducibility")

        keys = self._evaluation, self._others
        evaluation, others = jax.tree.map(
            marked, keys, is_leaf=lambda x: isinstance(x, RotationKey)
        )
        return dataclasses.replace(self, _goal=goal, _evaluation=evaluation, _others=others)

    def to(self, target: Any, *, backend: str | None = None, spread: bool = False) -> "ServerKey":
        """The key on a device, or replicated on several. Work then follows the data's sharding.

        Args:
            target: A `jax.Device`, a list of them, or a `Mesh`.
            backend: The back end to use there. By default `"xla"` and `"simulation"` stay as they
                are, and a native back end becomes the target's own.
            spread: Also share out the bootstraps of data that is not sharded, over as many of the
                devices as make it faster.
        """
        runtime.refuse_fork()
        self._require_concrete("move")
        sharding, mesh = placement.replicated_on(target, spread)
        local = list(sharding.addressable_devices)
        key = self
        if self._simulated:
            if backend not in (None, self.backend):
                raise ValueError(
                    f"A simulated key cannot become a {backend!r} one. Call generate_keys."
                )
        else:
            if backend is None and self._evaluation.backend.platform is None:
                backend = self.backend
            recipes, chosen = self._recipes(), self._evaluation.backend
            for device in local:
                chosen, _ = placement.choose(recipes, backend, device)
            if chosen is not self._evaluation.backend:
                key = self._converted(chosen, local[0])
        key = dataclasses.replace(key, _mesh=mesh, _spread=bool(spread) and mesh is not None)
        return placement.put(key, sharding)

    def __repr__(self) -> str:
        if self._simulated:
            return "ServerKey(SIMULATION: hides nothing)"
        notes = [describe(self.params), f"backend={self.backend!r}"]
        notes += [f"{option.keyword}=True" for option in parts.options_of(self._other_names)]
        if self._goal != "auto":
            notes.append(f"goal={self._goal!r}")
        if self._mesh is not None:
            notes.append(f"{'spread' if self._spread else 'replicated'} on {self._mesh.size}")
        return f"ServerKey({', '.join(notes)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "interface": INTERFACE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Another version of the native libraries may lay out prepared keys differently, and 0.1.0
        # had other classes (see `jaxfhe._moved`). The seeds and bodies say everything.
        is_current = state.pop("interface", None) == INTERFACE_VERSION
        is_first = isinstance(old := state["_evaluation"], types.SimpleNamespace)
        if is_first or (old.backend.platform and not is_current):
            tag, name = np.asarray(state["_tag"]), old.backend if is_first else old.backend.name
            if name == SIMULATION.name:
                key = self._simulation(old.params, tag)
            else:
                stored = material.from_leaves(state["_seeded"])
                backend = None if backends.named(name).platform else name
                key = self._from_material(old.params, stored, tag, backend)
            state = vars(key.optimize_for(state["_goal"]))
        vars(self).update(state)

    @property
    def _simulated(self) -> bool:
        return self._evaluation.backend.is_simulation

    @property
    def _is_reproducible(self) -> bool:
        return self._evaluation.rotation.is_reproducible

    def _part(self, name: str) -> Any:
        """The part of that name in prepared form, or `None` if this key lacks it."""
        return self._prepared().get(name)

    def _parts_of(self, option: Option) -> dict[str, Any]:
        """The parts that an option added, by name and in prepared form. There may be none."""
        if not self._other_names:
            return {}
        names = [part.name for part in parts.named(self._other_names) if part.option == option]
        return {name: self._part(name) for name in names}

    def _seeded_part(self, name: str) -> Seeded:
        """The part of that name in seeded form, for work that the host does on all 64 bits."""
        return material.from_leaves({name: self._seeded[name]})[name]

    def _require(self, option: Option, call: str) -> None:
        """Raises unless this key has the parts of an option, which `call` needs."""
        if option not in parts.options_of(self._other_names):
            raise UnsupportedParametersError(
                f"{call} needs a server key made with {option.keyword}=True, by generate_keys or "
                f"client.server_key. That needs {option.needs}."
            )

    @classmethod
    def _simulation(
        cls,
        params: Parameters,
        tag: np.ndarray,
        options: Collection[Option] = (),
        backend: Backend = SIMULATION,
    ) -> "ServerKey":
        recipes = parts.simulated(params, options)
        prepared = {name: recipe.simulate(backend) for name, recipe in recipes.items()}
        return cls(_tag=runtime.put(tag), **_as_fields(params, prepared))

    @classmethod
    def _from_material(
        cls, params: Parameters, stored: Material, tag: np.ndarray, backend: str | None = None
    ) -> "ServerKey":
        """Prepares seeded parts for a back end, and puts them on its device."""
        runtime.refuse_fork()
        recipes = parts.recipes(params, parts.options_of(stored))
        chosen, device = placement.choose(recipes, backend)
        material.require_fit(stored, recipes)
        prepared = _prepare(recipes, stored, chosen, device)
        key = cls(_tag=tag, _seeded=material.to_leaves(stored), **_as_fields(params, prepared))
        return placement.put_near(key, device)

    def _material(self) -> Material:
        """The seeded parts that this key was made from."""
        self._require_concrete("save")
        return material.from_leaves(self._seeded)

    def _recipes(self) -> Recipes:
        return parts.recipes(self.params, parts.options_of(self._other_names))

    def _prepared(self) -> dict[str, Any]:
        main = {"keyswitch": self._evaluation.keyswitch, "bootstrap": self._evaluation.rotation}
        return main | dict(zip(self._other_names, self._others))

    def _converted(self, backend: Backend, device: Any) -> "ServerKey":
        """This key for another back end. Parts whose form suits every back end are kept."""
        stale = {name: recipe for name, recipe in self._recipes().items() if not recipe.portable}
        prepared = self._prepared() | _prepare(stale, self._material(), backend, device)
        return dataclasses.replace(self, **_as_fields(self.params, prepared)).optimize_for(
            self._goal
        )

    def _require_concrete(self, verb: str) -> None:
        if isinstance(self._tag, jax.core.Tracer):
            raise TypeError(f"Cannot {verb} a traced key. Do so outside jit, vmap and scan.")

    def _admit(self, tree: Any) -> None:
        """Raises if this key and the ciphertexts in `tree` are known not to work together.

        Every public call that takes a server key begins here. Under a trace the tags are not known,
        and it falls to the computation to poison its results.
        """
        runtime.refuse_fork()
        if self._tag.shape != (2,):
            raise TypeError(
                f"This server key has batch axes {self._tag.shape[:-1]}. Pass one key, with "
                "in_axes=None to vmap and pmap."
            )
        if is_concrete(prepared := self._evaluation.rotation.prepared):
            self._check_platform(next(iter(prepared.devices())), "The server key")
        if is_concrete(self._tag):
            _warn_if_closed_over(self._tag)
        for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Encrypted)):
            if isinstance(leaf, Encrypted) and not leaf._is_promised_by(self._tag):
                leaf._check_key(self._tag, self.params, self._simulated)
                if is_concrete(leaf._words) and leaf._words.committed:
                    self._check_platform(next(iter(leaf._words.devices())), "The data")

    def _check_platform(self, device: Any, what: str) -> None:
        if not self._evaluation.backend.runs_on(device):
            raise BackendUnavailableError(
                f"{what} is on {device}, but the key was prepared for backend={self.backend!r}. "
                "jax.device_put does not convert a key: call server.to(device)."
            )


jax.tree_util.register_dataclass(
    ServerKey,
    data_fields=["_evaluation", "_tag", "_others", "_seeded"],
    meta_fields=["_other_names", "_goal", "_mesh", "_spread"],
)


def trivial(server: ServerKey, values: Any, dtype: Any = None) -> EncryptedArray:
    """Wraps clear values as an `EncryptedArray` that hides nothing.

    Use it where an encrypted array is needed but the values are known to the server, as for an
    opening balance or the first carry of a `scan`.

    Args:
        server: The key that the result is to be used with.
        values: Integers, bools or floats, concrete or traced, or the result of `clear`.
        dtype: The result's type; by default that of `values`. Floats must name one.
    """
    if not isinstance(server, ServerKey):
        raise TypeError(f"trivial takes the server key first, but got {type(server).__name__}.")
    runtime.refuse_fork()
    operand, words = trivial_operand(values, dtype), server._evaluation.words
    if may_be_cut(values):
        if operand.dtype.bits > 32:
            raise widening_error(values, operand.dtype)
        if dtype is None or operand.dtype.is_bool:
            warn_of_cut("jaxfhe.trivial got a traced 32-bit array.")
    if not is_staging():
        memory.require(
            8 * math.prod(operand.shape) * operand.dtype.blocks * words,
            placement.default_device(),
            "Pass the values as clear operands, or make them in parts.",
        )
    blocks = trivial_blocks(operand, words)
    # A scalar's tag would be the key's own buffer, which donating the result would delete.
    tag = jnp.copy(jnp.broadcast_to(server._tag, (*blocks.shape[:-3], 2)))
    return EncryptedArray(blocks, tag, operand.dtype)


def _prepare(recipes: Recipes, stored: Material, backend: Backend, device: Any) -> dict[str, Any]:
    with jax.set_mesh(None):  # This is work for one device, whatever mesh the caller has set.
        return {name: each.prepare(stored[name], backend, device) for name, each in recipes.items()}


def _as_fields(params: Parameters, prepared: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `ServerKey` that hold these prepared parts."""
    others = dict(prepared)
    evaluation = EvaluationKey(others.pop("keyswitch"), others.pop("bootstrap"), params)
    return {
        "_evaluation": evaluation,
        "_others": tuple(others.values()),
        "_other_names": tuple(others),
    }


def _warn_if_closed_over(tag: Any) -> None:
    """Called with a concrete key: warns, once for that key, if a trace is under way."""
    if not is_staging() or id(tag) in _warned or internals.passes_constants_as_arguments():
        return
    _warned[id(tag)] = tag
    warn(
        "A server key is closed over by a traced function, so jit copies it into the program, "
        "which is slow to compile and serves that key alone. Pass the key as an argument."
    )

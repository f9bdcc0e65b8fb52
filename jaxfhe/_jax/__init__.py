"""How jaxfhe plugs into JAX: primitives, sharding, chunks, tracing and compiled programs.

Nothing here knows how encryption works. This is the only folder that may use JAX's private names,
so it is the first place to look when a new JAX breaks something. Ruff refuses private imports
elsewhere, and `tests/_jax/test_private_names.py` refuses private attributes and checks this list.

In `primitives`:

- `dispatch.prim_requires_devices_during_lowering`: JAX collects the list of devices, which
  `custom_partitioning` needs, only for programs that hold a primitive of this set.
- The lowering's `axis_context`, whose classes JAX does not export: it alone says which devices a
  program is being compiled for.

In `partitioning`:

- `_to_xla_hlo_sharding` and `_device_assignment` of a sharding: XLA may split a mesh axis in a way
  that no `NamedSharding` can express, so shardings are read and written as XLA's own tilings.

In `runtime`:

- `xla_bridge._backends`: tells whether JAX has started, which makes a fork unsafe. Every public way
  to ask would start it.

In `internals`:

- `config.explicit_x64_dtypes`: makes it an error to cut a 64-bit type to 32 bits. JAX exports no
  form of this setting that holds for one thread only.
- `sharding_impls._internal_use_concrete_mesh` and `mesh.empty_concrete_mesh`: set the user's mesh
  aside, so that the CPU can fill a table. `jax.set_mesh` refuses to do that inside `jit`.
- `config.values`: reads the settings for closed-over constants, which have no attributes of their
  own. If JAX passes those as arguments, closing over a server key needs no warning.
- `_is_concrete` of a sharding: tells real devices from an abstract mesh.
- `_prim`, a parameter of the equation that calls a high-level primitive: the only way to the code
  that it stands for, which `lift` must see.
"""

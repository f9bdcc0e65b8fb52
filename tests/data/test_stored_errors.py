"""What cannot be done with stored data is refused with advice that fits it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfhe
from tests.lifting import harness

VALUES = np.arange(6, dtype=np.uint8).reshape(2, 3)


@pytest.fixture(scope="module")
def forms():
    client, server = harness.keys()
    array, listed = client.encrypt(VALUES), client.public_key().encrypt(VALUES)
    return {"array": array, "packed": jaxfhe.compress(server, array), "list": listed}


@pytest.mark.parametrize(
    ("join", "names", "advice"),
    [
        (jaxfhe.concatenate, ["list", "list"], "jaxfhe.expand"),
        (jaxfhe.stack, ["list", "list"], "CompactList.stack"),
        (jaxfhe.concatenate, ["packed", "array"], "only with each other"),
        (jaxfhe.concatenate, ["array", "packed"], "only with each other"),
        (jaxfhe.stack, ["packed", "packed"], "before jaxfhe.compress"),
    ],
)
def test_stored_data_is_not_taken_for_clear_values(forms, join, names, advice):
    with pytest.raises(TypeError, match=advice):
        join([forms[name] for name in names])


def test_vmap_along_a_packed_array_is_sent_inside_the_lifted_function(forms):
    with pytest.raises(TypeError, match="inside the lifted function"):
        jax.vmap(jaxfhe.lift(jnp.sum), (None, 0))(harness.keys()[1], forms["packed"][:1])

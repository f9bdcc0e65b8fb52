"""Every formula that an error or the manual advises, run on ciphertexts and compared with NumPy.

The formulas are read from the errors and the pages, so a new one fails here until it has an oracle.
"""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from tests.lifting.harness import keys, quick_jit

ROOT = Path(__file__).resolve().parents[2]
MODULES = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
ENCRYPTED = {"a", "b", "c", "i", "mask", "weights", "x", "y"}
client, server = keys()


def formulas(text):
    """The code spans of a text that compute something, as names and keywords do not."""
    found = []
    for span in re.findall(r"`([^`]+)`", text):
        try:
            (statement,) = ast.parse(span := " ".join(span.split())).body
        except (SyntaxError, ValueError):
            continue
        value = getattr(statement, "value", None)
        if isinstance(value, ast.Call | ast.BinOp | ast.Compare | ast.Subscript) or (
            isinstance(statement, ast.Assign) and " = " in span
        ):
            found.append(span)
    return found


def run(formula, cases):
    """The formula's value for each case. Names other than the `ENCRYPTED` are constants."""
    secrets = [{name: case[name] for name in ENCRYPTED & set(case)} for case in cases]

    def f(secrets):
        scopes = [MODULES | case | own for case, own in zip(cases, secrets)]
        for scope in scopes:
            exec(f"result = {formula}", scope)
        return [scope["result"] for scope in scopes]

    lifted = quick_jit(jaxfhe.lift(f))
    results = lifted(server.optimize_for("throughput"), jax.tree.map(client.encrypt, secrets))
    return [np.asarray(result).tolist() for result in client.decrypt(results)]


def exact(oracle, case):
    """An oracle's value on Python's integers, which never wrap."""
    wide = {k: v.astype(object) if isinstance(v, np.ndarray) else v for k, v in case.items()}
    return np.asarray(oracle(**wide)).tolist()


def each(*arrays, **constants):
    return [{"x": x, **constants} for x in arrays]


U8, I8 = np.uint8([255, 0, 254, 1, 253, 255]), np.int8([-128, 127, -127, -1, 126, -128])


def look_up(table, **index):
    return table[next(iter(index.values())).astype(int)]


def written(x, i, y):
    x[int(i)] = y
    return x


def wrapped(x):
    return x.astype(int).astype(np.int8)


TABLE = np.arange(256, dtype=np.int32) ** 3 % 1009
OPERANDS = [{"a": I8, "b": np.roll(I8, 1)}]
WRITES = [{"x": U8, "i": np.array(-1, np.int8), "y": np.array(7, np.uint8)}]

# The other formulas, by their text: the oracle and the cases.
ORACLES = {
    "jnp.asarray(table)[x]": (look_up, each(U8, I8.astype(np.int16), table=TABLE)),
    "jnp.asarray(table)[i]": (look_up, [{"i": np.int8([-127, 126]), "table": TABLE[:127]}]),
    "x == jnp.roll(x, 1)": (lambda x: x == np.roll(x, 1), each(U8, I8)),
    "x[i]": (lambda x, i: x[i.astype(int)], [{"x": U8, "i": np.int8([-6, -1, 0, 5])}]),
    "x.at[i].set(y)": (written, WRITES),
    "x = x.at[i].set(y)": (written, WRITES),
    "jnp.where(mask, x, 0)": (lambda mask, x: mask * x, each(U8, I8, mask=I8 < 0)),
    "jnp.where(c, a, b)": (lambda c, a, b: np.where(c, a, b), [OPERANDS[0] | {"c": U8 > 9}]),
    "a + b": (lambda a, b: wrapped(a + b), OPERANDS),
    "a < b": (lambda a, b: a < b, OPERANDS),
    "x[..., None] > thresholds": (
        lambda x, thresholds: x[..., None] > thresholds,
        [{"x": U8, "thresholds": np.arange(256, dtype=np.uint8)}],
    ),
    "x & 15": (lambda x: x % 16, each(U8, I8)),
    "jnp.minimum(x, 99)": (lambda x: np.minimum(x, 99), each(U8, I8)),
    "abs(x)": (lambda x: wrapped(abs(x)), each(I8)),
    "x * x": (lambda x: wrapped(x * x), each(I8)),
    'jnp.searchsorted(edges, x, method="compare_all")': (
        lambda edges, x: np.searchsorted(edges, x),
        [{"x": x, "edges": np.sort(x)} for x in (U8, I8)],
    ),
    'jnp.isin(x, listed, method="binary_search")': (
        lambda listed, x: np.isin(x, listed),
        [{"x": x, "listed": x[:3]} for x in (U8, I8)],
    ),
}

# What the errors and the manual quote as refused, and a fragment that is no whole formula.
QUOTED = {"int(x)", "range(x)", "x[x > 0]"}
QUOTED |= {"x[:i]", "x[mask]", "numpy_table[x]", "x.astype(np.int64)"}
FRAGMENTS = {"x.at[i]"}


def messages(path):
    """The strings of a module other than its docstrings."""
    tree = ast.parse(path.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = [n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in docstrings]
    return [n.value for n in strings if isinstance(n.value, str)]


def advised():
    """Formulas that call `jax.numpy` or `lax`; and any on `x`, in a text on lifted functions."""
    texts = [(path, text) for path in ROOT.glob("jaxfhe/**/*.py") for text in messages(path)]
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        texts.append((path, re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)))
    found = set()
    for path, text in texts:
        is_on_lifting = path.name in ("programs.md", "tutorial.md") or "lifting" in path.parts
        pattern = r"\b(jnp|lax|nn)\.|\.at\[|^a \W b$" + r"|\bx\b" * is_on_lifting
        found.update(span for span in formulas(text) if re.search(pattern, span))
    return sorted(found - FRAGMENTS)


@pytest.mark.parametrize("formula", advised())
def test_a_formula_in_an_error_or_the_manual(formula):
    if formula in QUOTED:
        x = U8[0] if formula in ("int(x)", "range(x)") else U8
        case = {"x": x, "y": U8, "i": U8[0], "mask": U8 > 9, "numpy_table": TABLE}
        with pytest.raises(jaxfhe.UnsupportedOperationError):
            run(formula, [case])
        return
    assert formula in ORACLES, "Give this formula an oracle, or list it as quoted."
    oracle, cases = ORACLES[formula]
    assert run(formula, cases) == [exact(oracle, case) for case in cases]


def test_the_search_finds_formulas_in_errors_and_in_pages():
    assert {"jnp.where(mask, x, 0)", "x = x.at[i].set(y)", "x & 15", "a + b"} <= set(advised())

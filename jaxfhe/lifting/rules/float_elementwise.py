"""Elementwise primitives on floats, each by the cheapest of three ways that applies.

1. As an integer circuit, if the operands are known to hold whole numbers: see `wholes`.
2. As a table, if they all follow from one narrow value: see `tabulation`.
3. On the bits of the floats, by `jaxfhe.floating`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfhe import radix
from jaxfhe._jax import internals
from jaxfhe.data.dtypes import DType, FloatType, any_dtype
from jaxfhe.floating import formats, functions, order, reals
from jaxfhe.floating.numbers import Flag
from jaxfhe.floating.reals import Real
from jaxfhe.lifting import clear_steps, refusals, tabulation, thresholds
from jaxfhe.lifting.interpreter import Interpreter
from jaxfhe.lifting.registry import float_rule
from jaxfhe.lifting.rules import elementwise
from jaxfhe.lifting.rules.float_movements import rearranged
from jaxfhe.lifting.steps import Step
from jaxfhe.lifting.values import ClearValue, Value, holds, integer, unbroadcast
from jaxfhe.lifting.wholes import INT32, Whole, whole
from jaxfhe.radix import Integer
from jaxfhe.radix.selection import clamp

_ON_BITS: dict[str, Callable[..., Integer]] = {
    "eq": order.eq,
    "ne": lambda a, b: radix.bitwise_not(order.eq(a, b)),
    "lt": order.lt,
    "le": order.le,
    "gt": lambda a, b: order.lt(b, a),
    "ge": lambda a, b: order.le(b, a),
    "eq_to": radix.eq,
    "lt_to": order.precedes,
    "le_to": lambda a, b: radix.bitwise_not(order.precedes(b, a)),
    "min": order.minimum,
    "max": order.maximum,
    "neg": order.neg,
    "abs": order.absolute,
    "sign": order.sign,
    "is_finite": order.is_finite,
    "nextafter": order.next_after,
}
_CORRECTLY_ROUNDED: dict[str, Callable[..., Real]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rem": reals.remainder,
    "sqrt": reals.sqrt,
    "floor": lambda x: reals.whole(x, "down"),
    "ceil": lambda x: reals.whole(x, "up"),
    "round": lambda x: reals.whole(x, "half away"),
    "round to even": lambda x: reals.whole(x, "to even"),
}
_APPROXIMATED: dict[str, Callable[..., Real]] = {"pow": functions.power} | {
    name: getattr(functions, name)
    for name in """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log
    log1p log2 logistic rsqrt sin sinh tan tanh""".split()  # noqa: SIM905
}


def operation(name: str, *operands: Integer, dtype: DType | None = None) -> Integer:
    """An elementwise primitive by its name, on the bits of floats."""
    if name in _ON_BITS:
        return _ON_BITS[name](*operands)
    dtype = dtype or operands[0].dtype
    if name in _CORRECTLY_ROUNDED:
        return _rounded(_CORRECTLY_ROUNDED[name], formats.SPARE_BITS, dtype, *operands)
    return _rounded(_APPROXIMATED[name], functions.SPARE_BITS, dtype, *operands)


def _rounded(
    function: Callable[..., Real], spare_bits: int, dtype: DType, *operands: Integer
) -> Integer:
    assert isinstance(dtype, FloatType)
    precision = dtype.fraction_bits + 1 + spare_bits
    return formats.pack(function(*(formats.unpack(x, precision) for x in operands)), dtype)


def _integer_power(x: Any, y: int, **_: Any) -> Any:
    """By repeated squaring, in the order in which XLA multiplies."""
    factors = []
    for place in range(abs(y).bit_length()):
        factors += [x] * (abs(y) >> place & 1)
        x = x * x
    power = functools.reduce(operator.mul, factors) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


_FORMULAS: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "one_minus_square": lambda x, **_: (1 + x) * (1 - x),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": _integer_power,
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
}


@float_rule(*_FORMULAS)
def _formula(interpreter: Interpreter, step: Step, *operands: Value) -> list[Value]:
    return interpreter.call(functools.partial(_FORMULAS[step.name], **step.params), *operands)


@float_rule("div")
def _divide(interpreter: Interpreter, step: Step, a: Value, b: Value) -> Value | list[Value]:
    """A product with the reciprocal is much cheaper, and is used wherever it gives JAX's bits."""
    is_exact, broadcasts = _has_exact_reciprocals(b), step.inputs[1].aval.size != step.aval.size
    if not (is_exact or (broadcasts and internals.inverts_divisors())):
        return _elementwise(interpreter, step, a, b)
    dtype = np.float32 if step.aval.dtype == jnp.bfloat16 and not is_exact else step.aval.dtype
    with clear_steps.on_cpu():
        return interpreter.call(
            lambda a, b: (a.astype(dtype) * (1 / b.astype(dtype))).astype(a.dtype), a, b
        )


def _has_exact_reciprocals(divisor: Value) -> bool:
    """Whether it holds known powers of two, which are normal floats, as their reciprocals are."""
    if not (isinstance(divisor, ClearValue) and divisor.is_known):
        return False
    array = unbroadcast(divisor.array)
    with np.errstate(invalid="ignore"):
        fractions, exponents = np.frexp(array.astype(np.float64))
    is_normal = abs(exponents - 1) <= -jnp.finfo(array.dtype).minexp
    return bool(np.all((abs(fractions) == 0.5) & is_normal))


@float_rule("mul")
def _multiply(interpreter: Interpreter, step: Step, a: Value, b: Value) -> Value | list[Value]:
    """Given an `out_dtype`, JAX converts the operands to that first."""
    dtype = step.aval.dtype
    if holds(dtype, a) and holds(dtype, b):
        return _elementwise(interpreter, step, a, b)
    return interpreter.call(lambda a, b: lax.mul(a.astype(dtype), b.astype(dtype)), a, b)


@float_rule("select_n")
def _select(interpreter: Interpreter, step: Step, which: Value, *cases: Value) -> Any:
    if integer(which).is_constant:
        return cases[min(max(integer(which).low, 0), len(cases) - 1)]
    return _elementwise(interpreter, step, which, *cases)


@float_rule(*sorted(tabulation.ELEMENTWISE - {*_FORMULAS, "div", "mul", "select_n"}))
def _elementwise(interpreter: Interpreter, step: Step, *operands: Value) -> Any:
    ways = [_as_integers, _as_table, _on_bits]
    if any(map(interpreter.tables.made, operands)):
        ways[:2] = _as_table, _as_integers
    return next(filter(None, (way(interpreter, step, operands) for way in ways)))


def _as_table(interpreter: Interpreter, step: Step, operands: Sequence[Value]) -> Value | None:
    is_cheap = _is_cheap(step, operands) and not any(map(interpreter.tables.made, operands))
    directly = functools.partial(_on_bits, interpreter, step, operands) if is_cheap else None
    return interpreter.tables.apply(step, operands, directly)


def _is_cheap(step: Step, operands: Sequence[Value]) -> bool:
    """Whether the step, with the conversion before it, costs less than a long table of floats."""
    if step.name == "div":
        return isinstance(operands[1], ClearValue) and step.aval.dtype != np.float16
    return step.name in ("mul", "min", "max")


def _on_bits(interpreter: Interpreter, step: Step, operands: Sequence[Value]) -> Any:
    name, dtype = step.name, any_dtype(step.aval.dtype)
    if name == "select_n":
        return rearranged(interpreter, step, *operands)
    if name == "convert_element_type":
        return formats.convert(integer(operands[0]), dtype)
    if name not in _ON_BITS | _CORRECTLY_ROUNDED | _APPROXIMATED:
        raise refusals.needs_table(step, tabulation.MOST_ENTRIES)
    if name == "pow" and (power := _simple_power(operands[1])):
        return _rounded(power, functions.SPARE_BITS, dtype, integer(operands[0]))
    if step.params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "round to even"
    return operation(name, *map(integer, operands), dtype=dtype)


def _simple_power(exponent: Value) -> Callable[[Real], Real] | None:
    if not (isinstance(exponent, ClearValue) and exponent.is_known):
        return None
    first, *others = set(unbroadcast(exponent.array).ravel().tolist())
    return None if others else functions.SIMPLE_POWERS.get(first)


def _as_integers(interpreter: Interpreter, step: Step, operands: Sequence[Value]) -> Any:
    """The result by integer arithmetic, if the operands are whole and so is the result."""
    if step.name == "convert_element_type":
        return _converted(operands[0], step.aval)
    found = [whole(x) for x in operands[step.name == "select_n" :]]
    if len(wholes := [x for x in found if x]) < len(found):
        return thresholds.compared(step.name, *operands) if len(operands) == 2 else None
    name, values = step.name, [integer(x.value) for x in wholes]
    if name in ("select_n", "min", "max"):
        return rearranged(interpreter, step, *operands)
    if name in ("eq", "ne", "lt", "le", "gt", "ge"):
        return elementwise.operation(name, *values)
    if name in ("eq_to", "lt_to", "le_to"):
        if any(x.minus for x in wholes):
            values = [integer(x.ordinal) for x in wholes]
        return elementwise.operation(name, *values)
    if name in ("floor", "ceil", "round"):
        return operands[0]
    if name == "is_finite":
        return Flag.of(True).integer
    a, b = wholes[0], wholes[-1]
    if name == "mul" and a.reach * b.reach > INT32.max:
        return None
    if name not in _SIGNS or (name == "rem" and values[1].low <= 0 <= values[1].high):
        return None
    value = elementwise.operation(name, *values)
    return Whole(value, _SIGNS[name](a, b, value)).as_float(step.aval)


def _sign_of_sum(a: Whole, b: Whole, value: Integer) -> Flag | None:
    return a.minus and b.minus and (a.sign & b.sign) | Whole(value).sign


# The sign bits of a result, from its first and last operands and its value, if it can be -0.0.
_SIGNS: dict[str, Callable[[Whole, Whole, Integer], Flag | None]] = {
    "add": _sign_of_sum,
    "add_any": _sign_of_sum,
    "sub": lambda a, b, value: a.minus and (a.sign & ~b.sign) | Whole(value).sign,
    "mul": lambda a, b, value: a.sign ^ b.sign,
    "rem": lambda a, b, value: a.sign,
    "neg": lambda a, b, value: ~a.sign,
    "abs": lambda a, b, value: None,
    "sign": lambda a, b, value: a.minus,
}


def _converted(x: Value, aval: Any) -> Value | None:
    source, dtype = integer(x), any_dtype(aval.dtype)
    if not source.dtype.is_float:
        fits = INT32.min <= source.low and source.high <= INT32.max
        return Whole(radix.cast(source, INT32)).as_float(aval) if fits else None
    if not (numbers := whole(x)):
        return None
    if dtype.is_float:
        return numbers.as_float(aval)
    value = integer(numbers.value)
    if not dtype.is_bool:
        value = clamp(value, max(dtype.min, INT32.min), min(dtype.max, INT32.max))
    return radix.cast(value, dtype)


@float_rule("bitcast_convert_type")
def _bitcast(interpreter: Interpreter, step: Step, x: Integer) -> Integer:
    return radix.bitcast(x, any_dtype(step.aval.dtype))

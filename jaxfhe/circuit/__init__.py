"""Circuits on arrays of blocks: from a program to a graph, to a plan, to a run.

Algorithms combine `Block`s linearly, apply tables with `lookup`, and rearrange elements with
`move`. That builds a graph. `plan_of` has a `Program` do so and turns the graph into a `Plan`,
which can be priced, printed and run. `docs/architecture.md` follows a program through this package.
"""

from jaxfhe.circuit.graph.blocks import Block, clear_array, clear_block, constant, joint_shape
from jaxfhe.circuit.graph.choices import device_count, level_price, may_choose_by_size, noise_limit
from jaxfhe.circuit.graph.nodes import CircuitError, Graph, Setting, Shape, current_line
from jaxfhe.circuit.graph.phases import STEP, TURN, Phase, PreciseRotation, levels_of
from jaxfhe.circuit.kinds.arrays import BlockArray
from jaxfhe.circuit.kinds.control import scan, switch, while_loop
from jaxfhe.circuit.kinds.conversions import conversion_price
from jaxfhe.circuit.kinds.lookups import (
    as_lookup,
    lookup,
    lookup_each,
    lookup_given,
    lookups,
    refresh,
)
from jaxfhe.circuit.kinds.movements import as_movement, at_shape, move
from jaxfhe.circuit.kinds.precise import ANYWHERE, SALTS, computed
from jaxfhe.circuit.kinds.products import Contraction, Product
from jaxfhe.circuit.kinds.reads import Arrangement, Field, can_read, cmux_price, read_table
from jaxfhe.circuit.kinds.sent import Sent
from jaxfhe.circuit.kinds.stages import Lookup
from jaxfhe.circuit.operands import ArrayType, Operand
from jaxfhe.circuit.plan.comparisons import ordinary_price, precise_price, prefers_precise
from jaxfhe.circuit.plan.footprints import Budget, Sizes
from jaxfhe.circuit.plan.plans import Plan
from jaxfhe.circuit.plan.prices import Price
from jaxfhe.circuit.planning import plan_of, quickest
from jaxfhe.circuit.program import Program, result_types

__all__ = [
    # Building a graph
    "Block",
    "BlockArray",
    "CircuitError",
    "Graph",
    "Lookup",
    "Shape",
    "as_lookup",
    "as_movement",
    "at_shape",
    "clear_array",
    "clear_block",
    "constant",
    "current_line",
    "device_count",
    "joint_shape",
    "level_price",
    "lookup",
    "lookup_each",
    "lookup_given",
    "lookups",
    "may_choose_by_size",
    "move",
    "noise_limit",
    "ordinary_price",
    "precise_price",
    "prefers_precise",
    "refresh",
    "scan",
    "switch",
    "while_loop",
    # Reading tables by CMuxes
    "Arrangement",
    "Field",
    "can_read",
    "cmux_price",
    "conversion_price",
    "read_table",
    # Values between the steps of a block, for the precise key
    "ANYWHERE",
    "SALTS",
    "STEP",
    "TURN",
    "Contraction",
    "Phase",
    "PreciseRotation",
    "Product",
    "Sent",
    "computed",
    "levels_of",
    # Planning
    "ArrayType",
    "Operand",
    "Budget",
    "Plan",
    "Price",
    "Program",
    "Setting",
    "Sizes",
    "plan_of",
    "quickest",
    "result_types",
]

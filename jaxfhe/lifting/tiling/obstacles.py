"""Naming the step that most stands in the way of small tiles."""

from __future__ import annotations

import math

from jaxfhe.lifting import locations
from jaxfhe.lifting.interpreter import CONTROL_FLOW
from jaxfhe.lifting.steps import Step
from jaxfhe.lifting.tiling.surveys import Survey


def obstacle(survey: Survey) -> str:
    """A sentence on that step, headed by the user's line; empty if there is no step to name."""
    costly = [step for step in survey.body.steps if survey.weight(step)]
    if not costly:
        return ""
    heaviest = max(costly, key=survey.weight)
    step = max(costly, key=lambda each: (_uncut(survey, each), survey.weight(each)))
    # An axis is to blame only if it is a good part of the largest work, as one of a square is.
    if (size := _uncut(survey, step)) ** 2 >= max(_largest(survey, heaviest), 2):
        return locations.at(step, f"`{step.name}` must hold {size:,} elements at once.")
    return locations.at(heaviest, f"Its largest step is `{heaviest.name}`.")


def _largest(survey: Survey, step: Step) -> int:
    own = (v for v in step.inputs + step.outputs if v in survey.slots)
    return max(v.aval.size for v in own if survey.slots[v].is_secret)


def _uncut(survey: Survey, step: Step) -> int:
    """The most elements of an encrypted operand that lie along axes which no split cuts."""
    if step.name in CONTROL_FLOW or step.name == "slice":  # Other means than splits cut those.
        return 1
    sizes = [1]
    for place, variable in enumerate(step.inputs):
        if survey.slots[variable].is_secret:
            cut = {split.inputs[place] for split in survey.splits(step)}
            sizes.append(math.prod(n for a, n in enumerate(variable.aval.shape) if a not in cut))
    return max(sizes)

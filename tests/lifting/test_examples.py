"""The examples, each of which checks itself against its clear result."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import sklearn.linear_model  # noqa: F401 (loads the BLAS libraries that are limited below)
from threadpoolctl import threadpool_limits

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ledger", "digits", "trees"])
def test_an_example_shows_its_cost_and_matches_the_clear_result(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--simulate"])
    with threadpool_limits(1):  # BLAS threads spin while they wait for a busy core
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"Cost\(bootstraps=[1-9].*the clear", printed, re.DOTALL)
    if name in ("digits", "trees"):
        with_floats, quantised = map(float, re.findall(r"([\d.]+)%", printed))
        assert quantised > max(90, with_floats - 3)

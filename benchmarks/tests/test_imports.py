"""The benchmarks take too long to run here, but they must keep up with the code's names."""

import importlib
import pkgutil

import pytest

import benchmarks
from tests import support

NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.ispkg]


@support.not_on_windows("the benchmarks use the lab, which is for Linux")
@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_can_be_imported(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__

"""Every example in the README, the manual and the docstrings, Cython's included, runs and prints what it shows."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from gpu.libraries import need

import dnnlx

ROOT = Path(__file__).parents[1]


def with_examples(*patterns):
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern) if ">>>" in path.read_text("utf-8"))
    return [str(path.relative_to(ROOT)) for path in paths]


def run(tests):
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    assert any(test.examples for test in tests)
    for test in tests:
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)


@pytest.mark.parametrize("page", with_examples("README.md", "docs/*.md"))
def test_page(page):
    if page == "docs/gpu.md":
        need("opencl")
    text = re.sub(r"(?m)^ *```.*$", "", (ROOT / page).read_text("utf-8"))  # a fence is no part of the output above it
    run([doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, page, page, 0)])


@pytest.mark.parametrize("source", with_examples("dnnlx/**/*.py", "dnnlx/**/*.pyx"))
def test_docstrings(source):
    """A docstring sees its module's names, `dnnlx` and `np`. They are read from the source, where none can hide."""
    module = importlib.import_module(".".join(Path(source).with_suffix("").parts).removesuffix(".__init__"))
    text, names = (ROOT / source).read_text("utf-8"), {**vars(module), "dnnlx": dnnlx, "np": np}
    parse = doctest.DocTestParser().get_doctest
    docstrings = re.finditer(r'(?s)"""(.*?)"""', text)
    run([parse(found[1], names, source, source, text.count("\n", 0, found.start())) for found in docstrings])

"""The examples in docs/python.md produce the output that the page shows."""

import doctest
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_python_api_examples_pass_as_doctests():
    results = doctest.testfile(str(DOCS_DIRECTORY / "python.md"), module_relative=False, encoding="utf-8")
    assert results.attempted > 20
    assert not results.failed

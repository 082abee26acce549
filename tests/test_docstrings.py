"""Every public name has an example, which runs as a reader would paste it."""

import doctest
import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import pytest

from support import public_modules

# Names and not objects, since some adapters import their library on first use.
PUBLIC = [f"{module}:{name}" for module in public_modules() for name in import_module(module).__all__]
MEMBER_KINDS = (property, cached_property, classmethod, staticmethod)


def failures_in(name):
    """doctest's report on the examples of an object and of its methods. Each starts from an empty namespace."""
    report = []
    for test in doctest.DocTestFinder().find(pkgutil.resolve_name(name), name, module=False):
        doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    return "".join(report)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name):
    docstring = inspect.cleandoc(pkgutil.resolve_name(name).__doc__ or "")  # its own, never a base class's
    examples = doctest.DocTestParser().get_examples(docstring.partition("\nExamples:\n")[2])
    assert any(example.want for example in examples), "It needs an Examples: section that prints something."
    assert not any(example.options.get(doctest.SKIP) for example in examples)
    if report := failures_in(name):
        pytest.fail(report, pytrace=False)


def test_the_examples_on_the_result_of_compare_run():
    if report := failures_in("uniform_prior.comparison.result:Comparison"):
        pytest.fail(report, pytrace=False)


def test_public_methods_and_properties_have_docstrings():
    bare = []
    for name in PUBLIC:
        owner = pkgutil.resolve_name(name)
        for member, value in vars(owner).items() if inspect.isclass(owner) else ():
            is_public = member[0] != "_" and (inspect.isfunction(value) or isinstance(value, MEMBER_KINDS))
            if is_public and not inspect.getdoc(getattr(owner, member)):
                bare.append(f"{name}.{member}")
    assert bare == []

"""Which folder may import which, in the order of the table in docs/architecture.md."""

import ast
import graphlib
from importlib import import_module

import pytest

from support import ROOT, public_modules

LIBRARY = ROOT / "uniform_prior"
# Besides itself and the shared modules, whose names start with an underscore.
MAY_IMPORT = {
    "features": set(),
    "embedding": {"features", "images"},
    "divergences": set(),
    "comparison": set(),
    "evaluation": {"features"},
    "diagnostics": {"features", "divergences"},
    "regularizer": {"features", "divergences"},
    "transfer": {"features"},
    "images": {"features"},
    "tasks": {"features", "divergences", "transfer", "images"},
    "adapters": {"features", "divergences", "regularizer", "transfer", "images", "tasks"},
}


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports_of(path):
    """Dotted names, also of imports inside functions and of those for type annotations."""
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[path.is_relative_to(ROOT / "benchmarks") : -node.level or 0]
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def modules_in(folder):
    names = {path: ".".join(path.relative_to(folder.parent).with_suffix("").parts) for path in folder.rglob("*.py")}
    return {name.removesuffix(".__init__"): path for path, name in names.items()}


def test_imports_in_the_library_point_one_way():
    wrong = []
    for module, path in modules_in(LIBRARY).items():
        for part in module.split(".")[1:2]:
            allowed = set() if part.startswith("_") else {part, *MAY_IMPORT[part]}
            parts = {name.split(".")[1] for name in imports_of(path) if name.startswith("uniform_prior.")}
            wrong += [(module, other) for other in parts - allowed if not other.startswith("_")]
    assert wrong == []


@pytest.mark.parametrize("folder", [LIBRARY, ROOT / "benchmarks" / "common"], ids=lambda folder: folder.name)
def test_no_import_closes_a_cycle(folder):
    modules = modules_in(folder)
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)} & set(modules)
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def is_public(name):
    modules = public_modules()
    module, _, last = name.rpartition(".")
    return name in modules or (module in modules and last in getattr(import_module(module), "__all__", ()))


def customers():
    return [path for folder in ("benchmarks", "integrations") for path in (ROOT / folder).rglob("*.py")]


def test_benchmarks_and_integrations_import_only_the_public_api():
    assert not is_public("uniform_prior.tasks.sampler")
    used = {(path.name, name) for path in customers() for name in imports_of(path) if name.startswith("uniform_prior")}
    assert [(file, name) for file, name in used if not is_public(name)] == []


def test_shared_benchmark_code_imports_no_script():
    scripts = {path.stem for path in (ROOT / "benchmarks").glob("*.py")}
    shared = (ROOT / "benchmarks" / "common").rglob("*.py")
    assert [(path.name, name) for path in shared for name in imports_of(path) if name.split(".")[0] in scripts] == []

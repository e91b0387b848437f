"""Imports run one way."""

import ast

import pytest

from tests.support import REPOSITORY

LEAVES = {"types", "randomness", "trees", "display", "ranking", "hosts", "compiling"}
LOWER = {"data", "backbones", "memory", "losses", "concepts", "replay", "tasks"}
MAY_IMPORT = {
    "data": set(),
    "backbones": set(),
    "memory": set(),
    "losses": set(),
    "concepts": {"backbones", "losses"},
    "replay": {"losses"},
    "tasks": {"data", "backbones", "losses"},
    "methods": LOWER,
    "report": {"memory", "files"},
    "training": LOWER | {"methods", "report", "files"},
}


def imports(package):
    for path in (REPOSITORY / "comem_jax" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_is_below_it(package):
    found = {name[1] for name in imports(package) if name[0] == "comem_jax"}
    assert found and found <= MAY_IMPORT[package] | LEAVES | {package}


def test_the_memory_runs_without_jax_and_the_losses_without_modules():
    assert not {name[0] for name in imports("memory")} & {"jax", "flax"}
    assert not {name[0] for name in imports("losses")} & {"flax", "ml_collections"}

"""Imports run one way, and what need not train does not load the training code."""

import ast
import json
import re
import shutil

import pytest

from tests.support import REPOSITORY, python

SOURCE = REPOSITORY / "comem_jax"
TABLE = (REPOSITORY / "docs/architecture.md").read_text().partition("## Packages")[2]
ROWS = [re.findall(r"`(\w+)(?:/|\.py)`", row) for row in re.findall(r"(?m)^\| (`.*?) \|", TABLE)]
LEVELS = {package: level for level, row in enumerate(ROWS) for package in row}
PUBLIC = {"Learner", "UserError", "check_data", "load_config"}


def imports(package):
    for path in [*(SOURCE / package).rglob("*.py"), *SOURCE.glob(f"{package}.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def loaded_by(code, *arguments):
    """The modules that a fresh process has imported once `code` has run, and what it printed."""
    ending = "import atexit, json, sys; atexit.register(lambda: print(json.dumps([*sys.modules])))"
    result = python("-c", f"{ending}\n{code}", *arguments)
    return set(json.loads(result.stdout.splitlines()[-1])), result


def test_the_table_lists_every_package():
    assert LEVELS.keys() == {path.stem for path in SOURCE.glob("[a-z]*") if path.stem != "py"}


@pytest.mark.parametrize("package", LEVELS)
def test_a_package_imports_only_what_is_below_it(package):
    found = {name[1] for name in imports(package) if name[0] == "comem_jax"}
    found = {"learner" if name in PUBLIC else name for name in found}
    assert not {name for name in found if LEVELS[name] < LEVELS[package]}


def test_the_memory_runs_without_jax_and_the_losses_without_modules():
    assert not {name[0] for name in imports("memory")} & {"jax", "flax"}
    assert not {name[0] for name in imports("losses")} & {"flax", "ml_collections"}


def test_no_folder_is_a_long_list():
    folders = [path.parent for path in SOURCE.rglob("__init__.py")]
    assert not [folder for folder in folders if len(list(folder.glob("[a-z]*.py"))) > 15]


def test_nothing_reaches_into_a_learner():
    assert [
        p.name for p in SOURCE.rglob("*.py") if re.search(r"\._run\b(?!\()", p.read_text())
    ] == ["learner.py"]


@pytest.mark.parametrize(
    ("module", "flags", "code", "says"),
    [
        ("cli", "--help", 0, "Keep adapting"),
        ("cli", "learn --help", 0, "--start-from"),
        ("cli", "lern", 2, "invalid choice"),
        ("cli", "embed run --imgaes x", 2, "required"),
        ("cli", "learn run --data x --config.train.epoch=3", 1, "Did you mean train.epochs?"),
        ("cli", "learn run --data x --config.train.epochs=few", 1, "takes a whole number"),
        ("main", "--help", 0, "--workdir"),
        ("main", "--config=retrieval --config.sead=1", 1, "Did you mean seed?"),
    ],
)
def test_help_and_a_mistake_in_the_flags_answer_without_jax(module, flags, code, says):
    modules, result = loaded_by(
        f"from comem_jax.{module} import main; exit(main())", *flags.split()
    )
    assert result.returncode == code
    assert says in result.stdout + result.stderr
    assert "jax" not in modules


def test_embedding_imports_no_training_code(tmp_path, stream):
    """The stored run has a memory and task heads, neither of which embedding may need code for."""
    workdir = shutil.copytree(REPOSITORY / "tests/fixtures/format-2/run", tmp_path / "run")
    code = """
from comem_jax import Learner
from comem_jax.cli import main
workdir, images, out = sys.argv[1:]
learner = Learner.load(workdir)
assert learner.embed_texts(["a star"]).shape == learner.embed_images([images + "/val-0.png"]).shape
assert main(["embed", workdir, "--images", images, "--out", out]) == 0
assert main(["search", workdir, "--index", out, "--text", "a star"]) == 0
"""
    modules, result = loaded_by(code, workdir, stream / "a/images", tmp_path / "index.npz")
    assert result.returncode == 0, result.stderr
    assert "comem_jax.model.predictor" in modules
    unwanted = {"igraph", "matplotlib", "comem_jax.training", "comem_jax.methods"}
    assert not modules & (unwanted | {"comem_jax.runs.loop", "comem_jax.memory"})

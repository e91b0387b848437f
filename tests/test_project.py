"""The docs' examples and links, the installed package, and runs that earlier versions stored."""

import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from comem_jax import Learner, load_config
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.config.loading import settings_of
from comem_jax.data.formats import FORMATS
from comem_jax.runs.storage.checkpoints import FORMAT_VERSION
from tests.support import REPOSITORY, blocks, python

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def test_the_python_examples_run(stream, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    for name, task in (("shoes", "a"), ("maps", "b")):
        shutil.copytree(stream / task, tmp_path / "data" / name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("docs/python.md", "python"):
        exec(block, names)
    names["images"][0].save("photo.jpg")
    for use_the_export in blocks("docs/export.md", "python"):
        if "sentence_transformers" not in use_the_export or find_spec("sentence_transformers"):
            exec(use_the_export, names)
    assert names["learner"].results["tasks"] == ["shoes", "colours", "maps"]
    assert names["quiz"].results["answers"] == 8
    assert names["cosines"].shape == (3, 2) and names["probabilities"].shape == (1, 2)


def notebook_cells():
    notebook = json.loads((REPOSITORY / "notebooks/comem.ipynb").read_text())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]


@pytest.mark.slow
def test_the_notebook_runs_twice(tmp_path, monkeypatch):
    form, *cells = notebook_cells()
    monkeypatch.chdir(tmp_path)
    names, cosines = {}, []
    exec(form, names)
    names |= {"CONFIG": "retrieval:smoke", "TASKS": "studio,neon", "EPOCHS": 1, "TUNE": "head"}
    for _ in range(2):
        for cell in cells:
            exec(cell, names)
        assert [results["method"] for results in names["results"].values()] == ["finetune", "comem"]
        cosines.append(names["cosines"])
    assert cosines[0].shape == (3, 3)
    np.testing.assert_allclose(*cosines, atol=1e-6)
    assert list(tmp_path.glob("model*/model.safetensors")) == [
        tmp_path / names["model"] / "model.safetensors"
    ]


@pytest.mark.parametrize(
    ("present", "choice", "expected"),
    [
        ("jax_plugins", {"ACCELERATOR": "cuda"}, ["./comem-jax", f"jax=={jax.__version__}"]),
        ("libtpu", {}, ["./comem-jax", f"jax=={jax.__version__}"]),
        ("jax", {}, ["./comem-jax"]),
        ("jax", {"ACCELERATOR": "cuda"}, ["./comem-jax[cuda]"]),
    ],
)
def test_the_notebook_keeps_an_accelerators_jax(monkeypatch, present, choice, expected):
    form, install, *_ = notebook_cells()
    names, pip = {}, Mock(return_value=Mock(returncode=0))
    exec(form, names)
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.run", pip)
        patch.setattr("importlib.util.find_spec", lambda name: name == present)
        exec(install, names | choice)
    assert pip.call_args.args[0][1:] == ["-m", "pip", "install", *expected]


def test_the_vocabulary_example_is_valid():
    [text] = blocks("docs/concepts.md", "toml")
    assert "left lung" in Vocabulary.from_toml(text, "").entities


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_files_and_settings_that_exist(page):
    text, settings = page.read_text(), settings_of(load_config())
    if page.name == "extending.md":  # its example adds this setting
        settings |= {"rivals.mapped_back.hidden": 0}
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
    sections = "|".join({key.partition(".")[0] for key in settings if "." in key})
    for key in re.findall(
        rf"(?:`|--config\.)((?:{sections})\.(?!py|csv|json|txt)[a-z0-9_.]+)", text
    ):
        key = key.rstrip(".")
        assert any(f"{setting}.".startswith(f"{key}.") for setting in settings), key


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_every_page_is_in_the_index(index):
    linked = re.findall(r"\]\((?:docs/)?([\w-]+\.md)\)", (REPOSITORY / index).read_text())
    assert {page.name for page in PAGES} - {"README.md", *linked} == set()


def test_every_page_that_the_source_names_exists():
    """Released versions print these names in their messages, so a page keeps its name."""
    patterns = ["comem_jax/**/*.py", "benchmarks/**/*.py", "configs/**/*.toml", "configs/*.py"]
    patterns += ["launch/*.sh", "notebooks/*.ipynb", "Makefile", "requirements.txt", ".ci/run"]
    texts = [path.read_text() for pattern in patterns for path in REPOSITORY.glob(pattern)]
    named = set(re.findall(r"docs/[\w-]+\.md", "\n".join(texts)))
    assert "docs/data.md" in named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_every_format_is_documented():
    assert all(f"| `{name}` |" in (REPOSITORY / "docs/data.md").read_text() for name in FORMATS)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_format_opens_whole_and_goes_on(tmp_path, version):
    """Each was stopped in its second task. Never regenerate one: add a migration instead."""
    stored = shutil.copytree(REPOSITORY / f"tests/fixtures/format-{version}", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    learner = Learner.load(stored / "run")
    assert expected["results"].items() <= learner.results.items()
    np.testing.assert_allclose(learner.embed_texts(["a red star"]), expected["before"], atol=1e-4)

    results = learner.learn(stored / "second")
    assert results["tasks"] == ["first", "second"]
    if classified := expected.get("classified"):  # a classifier leaves nothing to replay
        [found] = learner.classify([stored / "second/test-0.png"])
        assert found["top"] == [pytest.approx(entry, abs=1e-3) for entry in classified["top"]]
    else:
        assert results["statistics"][1]["loss/distillation"] > 0
    # A later version may train otherwise, but it takes only the one step that was left.
    np.testing.assert_allclose(learner.embed_texts(["a red star"]), expected["after"], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_main_job(tmp_path, source):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, tmp_path / "clone"], check=True)
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone", check=True)
        [package] = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package, check=True)
    shutil.rmtree(tmp_path / "clone")

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in python("-c", "import comem_jax; print(comem_jax)", **outside).stdout
    run = python(
        "-m", "comem_jax.main", "--config=configs/retrieval.py:smoke", "--workdir=run", **outside
    )
    assert run.returncode == 0 and "after mosaic" in run.stdout, run.stderr
    assert python(tmp_path / "site/bin/comem", "export", "run", "model", **outside).returncode == 0

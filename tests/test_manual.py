"""The commands of the README and the manual, run as they are written, on the tiny backbone."""

import json
import re
import shlex
import shutil

import pytest

from comem_jax import cli, main
from comem_jax.presets import retrieval
from comem_jax.runs import sweeps
from tests.support import QUICK, REPOSITORY

PAGES = ["README.md", "docs/commands.md", "docs/report.md", "docs/privacy.md", "docs/sweeps.md"]
FOLDERS = {"data/shoes": "a", "data/maps": "b", "data/xrays": "c", "maps": "b"}
FOLDERS |= {"catalogue/week-01": "a", "catalogue/week-02": "b", "other-shoes": "c"}


def commands(page):
    """Less those that need `make` or a cluster."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True) for line in lines if line.startswith(("comem", "python"))
    ]


def write_files(folder, stream):
    for name, task in FOLDERS.items():
        shutil.copytree(stream / task, folder / name)
    shutil.copytree(REPOSITORY / "configs", folder / "configs")
    photos = sorted(shutil.copytree(stream / "c/images", folder / "photos").iterdir())
    shutil.copy(photos[0], folder / "photo.jpg")
    paths = [f"photos/{photo.name}" for photo in photos]
    asked = [{"image": path, "question": "Which?", "answer": path[7:10]} for path in paths]
    files = {
        "general.csv": ["image,caption", *(f"{path},scene {i}" for i, path in enumerate(paths))],
        "statements.csv": ["image,positive,negative", *(f"{path},a shape,a dog" for path in paths)],
        "questions.jsonl": map(json.dumps, asked),
        "labels.txt": ["boots", "sandals"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_every_command_runs(page, stream, tmp_path, monkeypatch):
    derived, read_sweep = retrieval.derived, sweeps.read_sweep
    small = retrieval.PRESETS["smoke"] | QUICK | {"memory.budget_mb": 1.0, "gate.confidence": 0.1}
    monkeypatch.setattr(retrieval, "derived", lambda own, *rest: derived(small | own, *rest))
    monkeypatch.setattr(sweeps, "read_sweep", lambda *arguments: read_sweep(*arguments)[1:3])
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, stream)
    if page in ("docs/report.md", "docs/privacy.md"):  # these go on from the README's run
        assert cli.main(["learn", "runs/shop", "--data", "data/shoes"]) == 0
    assert commands(page)
    for program, *arguments in commands(page):
        code = cli.main(arguments) if program == "comem" else main.main(arguments[2:])
        assert code == 0, arguments

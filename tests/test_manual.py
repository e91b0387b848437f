"""The commands of the README and the manual, run as they are written, on the tiny backbone."""

import json
import pickle
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from comem_jax import cli, main
from comem_jax.presets import retrieval
from comem_jax.runs import sweeps
from tests.data import benchmark_writers
from tests.support import QUICK, REPOSITORY, blocks, python
from tests.test_segmentation import write_task as write_masks

FROM_NOTHING = ["README.md", "docs/preparing.md", "docs/learning.md", "docs/tasks.md"]
FROM_NOTHING += [
    "docs/sweeps.md",
    "docs/classifying.md",
    "docs/segmenting.md",
    "docs/large-data.md",
]
FROM_A_RUN = ["docs/search.md", "docs/export.md", "docs/resuming.md", "docs/report.md"]
FROM_A_RUN += ["docs/privacy.md", "docs/onnx.md", "docs/updating.md"]
WITH_A_TEST_OF_THEIR_OWN = ["tutorial", "protocols", "launchers", "extending"]
# These install packages, check a machine, or take hours.
RUN_BY_HAND = ["install", "contributing", "accelerator-check", "results"]
NUMBER = re.compile(r"-?\d+\.\d+")
FOLDERS = {"data/shoes": "a", "data/maps": "b", "data/xrays": "c"}
FOLDERS |= {"catalogue/week-01": "a", "catalogue/week-02": "b", "other-shoes": "c"}


def split_lines(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]


def script(page):
    return "".join(blocks(page, "sh"))


def commands(page):
    """A page's commands, less those that need `make`. Of a Slurm array, it gives the first job."""
    lines = split_lines(script(page).replace("$SLURM_ARRAY_TASK_ID", "1"))
    lines = [shlex.split(line[-1]) if line[:1] == ["sbatch"] else line for line in lines]
    return [line for line in lines if line[:1] in (["comem"], ["python"])]


def test_every_page_with_commands_is_run():
    pages = {path.stem for path in REPOSITORY.glob("docs/*.md") if script(path)}
    covered = [Path(page).stem for page in FROM_NOTHING + FROM_A_RUN]
    assert pages == {*covered, *WITH_A_TEST_OF_THEIR_OWN, *RUN_BY_HAND} - {"README"}


def write_files(folder, stream):
    for name, task in FOLDERS.items():
        shutil.copytree(stream / task, folder / name)
    shutil.copytree(REPOSITORY / "configs", folder / "configs")
    photos = sorted(shutil.copytree(stream / "c/images", folder / "photos").iterdir())
    shutil.copy(photos[0], folder / "photo.jpg")
    for task, shapes in {"birds": photos[:24], "weeds": photos[24:48]}.items():
        for number, photo in enumerate(shapes):
            (own := folder / "data" / task / f"{task} {number % 3}").mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(photo, own)
    write_masks(folder / "data/streets", ["grass", "road"])
    write_masks(folder / "data/aerial", ["road", "water", "sand"])
    paths = [f"photos/{photo.name}" for photo in photos]
    asked = [{"image": path, "question": "Which?", "answer": path[7:10]} for path in paths]
    files = {
        "general.csv": ["image,caption", *(f"{path},scene {i}" for i, path in enumerate(paths))],
        "statements.csv": ["image,positive,negative", *(f"{path},a shape,a dog" for path in paths)],
        "questions.jsonl": map(json.dumps, asked),
        "questions.csv": ["image,question", *(f"{path},Which?" for path in paths[:3])],
        "queries.txt": ["red boots", "a map"],
        "labels.txt": ["boots", "sandals"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def tiny_defaults(stream, tmp_path, monkeypatch):
    """Enters a folder with the pages' files, where runs are tiny and a sweep has two of them."""
    derived, read_sweep = retrieval.derived, sweeps.read_sweep
    small = retrieval.PRESETS["smoke"] | QUICK | {"memory.budget_mb": 1.0, "gate.confidence": 0.1}
    monkeypatch.setattr(retrieval, "derived", lambda own, *rest: derived(small | own, *rest))
    monkeypatch.setattr(sweeps, "read_sweep", lambda *arguments: read_sweep(*arguments)[1:3])
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, stream)


@pytest.mark.slow
@pytest.mark.parametrize("page", FROM_NOTHING + FROM_A_RUN)
def test_every_command_runs(page, tiny_defaults):
    if page in FROM_A_RUN:
        assert cli.main(["learn", "runs/shop", "--data", "data/shoes"]) == 0
    assert commands(page)
    for program, *arguments in commands(page):
        if arguments[:2] == ["audit", "models/shop"]:  # the tiny one has no name for the card
            arguments.append("--config.backbone=tiny")
        code = cli.main(arguments) if program == "comem" else main.main(arguments[2:])
        assert code in (0, 3 * ("--require-better" in arguments)), arguments


@pytest.mark.slow
def test_the_protocols_commands_run(stream, tiny_defaults):
    converting, sweeping, streaming = commands("docs/protocols.md")
    Path("split_file.pickle").write_bytes(pickle.dumps(listed := {"image_splits": {"1": "val"}}))
    python(*converting[1:], cwd=".", check=True)
    assert json.loads(Path("splits.json").read_text()) == listed

    benchmark_writers.vqa(Path("VQACL"), "train2014", range(120))
    benchmark_writers.category_map(Path("VQACL"), range(120))
    assert cli.main(sweeping[1:]) == 0

    shutil.copytree(stream, "RETRIEVAL_TASKS")
    records = [(number, "a red bus", "a blue bus") for number in range(60)]
    benchmark_writers.construct_vl(Path("CONSTRUCT_VL"), {"Attribute/vg/color": records})
    assert main.main(streaming[3:]) == 0


def run_in_process(program, *arguments):
    if program == "comem":
        assert cli.main(arguments) == 0, arguments
    elif program == "python":
        runpy.run_path(*arguments)
    else:
        assert (program, arguments[0]) == ("rm", "-r")
        for path in map(Path, arguments[1:]):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_reads_the_same(printed, shown):
    """The words are equal, and the numbers as close as another CPU's rounding leaves them."""
    words = [re.sub("-{3,}", "", NUMBER.sub("#", text)).split() for text in (printed, shown)]
    assert words[0] == words[1], printed
    for ours, theirs in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        is_cosine = len(theirs.partition(".")[2]) == 4
        assert float(ours) == pytest.approx(float(theirs), abs=0.05 if is_cosine else 3), printed


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    steps, _ = page.split("## Use the real model")
    monkeypatch.chdir(tmp_path)
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", steps, re.DOTALL):
        if language == "python":
            Path("draw.py").write_text(block)
        elif language == "sh":
            for line in split_lines(block):
                run_in_process(*line)
            printed = capsys.readouterr().out
        else:
            assert_reads_the_same(printed, block)
    assert Path("runs/comem/report.html").exists()
    assert Path("models/tutorial/model.safetensors").exists()

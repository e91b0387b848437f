"""The worked examples of docs/extending.md, added to a copy of the package as the page says."""

import json
import re
import shlex
import shutil

import pytest

from tests.support import QUICK, REPOSITORY, python

PAGE = (REPOSITORY / "docs/extending.md").read_text()
RUN_ALL = """
import json, sys
from comem_jax import cli, main
for first, *rest in json.loads(sys.argv[1]):
    assert (cli.main(rest) if first == "comem" else main.main(rest[2:])) == 0
"""


def write_ratings(folder, stream):
    """A caption is rated high if it has the word "left" or "above", which only training tells."""
    shutil.copytree(stream / "a/images", folder / "images")
    for split in ("train", "val", "test"):
        records = map(json.loads, (stream / f"a/{split}.jsonl").read_text().splitlines())
        rows = [
            {
                "image": r["image"],
                "text": text,
                "rating": 0.9 if re.search("left|above", text) else 0.1,
            }
            for r in records
            for text in r["captions"]
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, stream):
    """Both examples are added, and then the page's commands are run in one process."""
    root = tmp_path_factory.mktemp("checkout")
    for folder in ("comem_jax", "configs"):
        shutil.copytree(REPOSITORY / folder, root / folder)
    for path, code in re.findall(r"(?s)Save it as\s+`(.*?)`:\s+```python\n(.*?)```", PAGE):
        (root / path).write_text(code)
        added = rf"(?s)In `(\S+)`, import `{(root / path).stem}` and add.*?```python\n(.*?)```"
        [(table, line)] = re.findall(added, PAGE)
        package, _, module = path.removesuffix(".py").replace("/", ".").rpartition(".")
        source = (root / table).read_text().replace("\n}", f"\n{line}}}", 1)
        (root / table).write_text(f"from {package} import {module}\n{source}")
    write_ratings(root / "data/rated", stream)

    scripts = "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE)).replace("\\\n", "")
    method, learn, evaluate = map(shlex.split, scripts.splitlines())
    quick = [f"--config.{key}={value}" for key, value in QUICK.items()]
    method += [*quick, f"--config.data.root={stream}"]
    learn += [*quick, "--config.train.epochs=16"]
    commands = json.dumps([method, learn, evaluate])
    result = python("-c", RUN_ALL, commands, cwd=root)
    assert result.returncode == 0, result.stderr
    return root, result.stdout


def test_a_new_method_trains_a_network_of_its_own(checkout):
    results = json.loads((checkout[0] / "runs/mapped/results.json").read_text())
    width = 64  # of the tiny model's embeddings
    assert results["other_parameters"] == {"mapping": 2 * width * 32 + 32 + width}
    first, second, _ = results["statistics"]
    assert first["gradient/mapping"] == 0 < second["gradient/mapping"]  # no teacher at first
    assert second["loss/total"] == pytest.approx(second["loss/task"] + 5 * second["loss/distance"])


def test_a_new_kind_is_learned_saved_and_scored_again(checkout):
    results = json.loads((checkout[0] / "runs/rated/results.json").read_text())
    assert (results["kinds"], results["metrics"]) == (["rating"], ["closeness"])
    [[learned]] = results["scores"]
    assert results["zero_shot"] == [pytest.approx(60)] and learned > 70
    assert checkout[1].split()[-2:] == ["closeness", f"{learned:.2f}"]

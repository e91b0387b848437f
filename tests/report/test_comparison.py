"""Runs side by side, from made-up results."""

import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import cli, load_config
from comem_jax.report import formats
from comem_jax.report.bootstrap import paired_bootstrap
from comem_jax.report.continual import continual_metrics, progress
from comem_jax.report.plots import comparison as plots
from comem_jax.report.runs import SavedRun

DIFFICULTY = np.random.default_rng(0).uniform(20, 80, (2, 200))


def write_run(folder, method, seed, gain, data="d", **settings):
    images = DIFFICULTY + gain + np.random.default_rng([seed, len(method)]).normal(0, 5, (2, 200))
    zero_shot, last = [40.0, 41.0], images.mean(axis=1).tolist()
    scores = [[last[0] + 1, 41.0], last]
    results = {
        **continual_metrics(scores, zero_shot),
        **{"method": method, "split": "test", "tasks": ["a", "b"], "stages": ["a", "b"]},
        **{"zero_shot": zero_shot, "scores": scores, "progress": progress(scores, zero_shot)},
        **{"held_out_data": [f"{data}0", f"{data}1"], "training_data": ["t0", "t1"]},
        **{"memory_bytes": 10**6, "trainable_parameters": 5},
        "statistics": [{}, {"sampler/acceptance": 0.25}],
    }
    config = load_config(overrides={"method": method, "seed": seed, **settings}).to_dict()
    shares = {
        "stages": 2,
        "scores": dict(zip(results["held_out_data"], images.tolist(), strict=True)),
    }
    folder.mkdir(parents=True)
    for name, content in (("results", results), ("config", config), ("by_image", shares)):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return results["last"]


@pytest.fixture
def lasts(tmp_path):
    return {
        method: [
            write_run(tmp_path / f"runs/{method}/{seed}", method, seed, gain) for seed in range(3)
        ]
        for method, gain in {"comem": 3, "er": 2.95, "finetune": 0}.items()
    }


def compared(capsys, *arguments):
    assert cli.main(["compare", *map(str, arguments), "--format=csv"]) == 0
    out, err = capsys.readouterr()
    return {row[""]: row for row in csv.DictReader(io.StringIO(out))}, err


def test_the_table_has_means_deviations_and_verdicts(tmp_path, lasts, capsys):
    rows, warnings = compared(
        capsys, tmp_path / "runs", "--against=comem", "--show=sampler/acceptance"
    )
    assert not warnings and float(rows.pop("zero-shot")["last"]) == 40.5
    assert {name: row["verdict"] for name, row in rows.items()} == {
        "comem": "reference",
        "er": "tie",
        "finetune": "worse",
    }
    for name, row in rows.items():
        found = [float(row[key]) for key in ("last", "last deviation", "sampler/acceptance")]
        assert found == pytest.approx([np.mean(lasts[name]), np.std(lasts[name], ddof=1), 0.25])
    gap = np.mean(lasts["finetune"]) - np.mean(lasts["comem"])
    assert float(rows["finetune"]["difference"]) == pytest.approx(gap)


def test_it_warns_of_other_budgets_and_data_and_tests_only_like_with_like(tmp_path, lasts, capsys):
    write_run(tmp_path / "runs/small", "er", 0, 0, **{"memory.budget_mb": 0.25})
    write_run(tmp_path / "runs/other", "lwf", 0, 0, data="e")
    shutil.copytree(tmp_path / "runs/er/0", tmp_path / "runs/cut")
    (tmp_path / "runs/cut/results.json").write_text("{")
    rows, warnings = compared(capsys, tmp_path / "runs")
    for words in ("budget, in MB", "held out data", "different seeds", "cut is unfinished"):
        assert words in warnings
    assert rows["lwf"]["verdict"] == "untested"
    assert (
        rows["er, memory.budget_mb=0.25"]["seeds"],
        rows["er, memory.budget_mb=2.0"]["seeds"],
    ) == ("1", "3")


def test_novel_composition_is_averaged_over_the_five_groups_seed_by_seed(tmp_path, capsys):
    novel = np.random.default_rng(2).uniform(10, 50, (2, 3, 5))
    for (which, seed, group), score in np.ndenumerate(novel):
        folder, held_out = tmp_path / f"{which}-{seed}-{group}", group + 1
        write_run(folder, ("comem", "er")[which], seed, 0, **{"data.vqacl.unseen_group": held_out})
        results = json.loads((folder / "results.json").read_text())
        (folder / "results.json").write_text(json.dumps(results | {"novel_composition": score}))
    shutil.rmtree(tmp_path / "1-2-4")
    rows, _ = compared(capsys, tmp_path)
    one = rows["comem, data.vqacl.unseen_group=2"]
    assert float(one["novel_composition"]) == pytest.approx(novel[0, :, 1].mean())
    for method, means in (("comem", novel[0].mean(axis=1)), ("er", novel[1, :2].mean(axis=1))):
        row = rows[f"mean of five groups, method={method}"]
        found = [row[key] for key in ("seeds", "novel_composition", "novel_composition deviation")]
        assert [*map(float, found)] == pytest.approx([len(means), means.mean(), means.std(ddof=1)])


def test_out_has_every_format_and_the_plots(tmp_path, capsys):
    for budget in (0.5, 1, 2):
        write_run(tmp_path / f"runs/{budget}", "comem", 0, budget, **{"memory.budget_mb": budget})
    compared(capsys, tmp_path / "runs", "--out", tmp_path / "out")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names >= {"table.txt", "table.md", "table.csv", "table.tex", "last.pdf", "progress.png"}
    assert names >= {"score-by-memory.png", "score-by-time.pdf"}
    assert (tmp_path / "out/last-by-memory.budget_mb.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--against=x", "Choose from: "), ("--show=acceptance", "sampler/acceptance")],
)
def test_a_wrong_name_gets_the_right_ones(tmp_path, lasts, capsys, flag, advice):
    assert cli.main(["compare", str(tmp_path / "runs"), flag]) == 1
    assert advice in capsys.readouterr().err


def test_the_bootstrap_is_a_naive_one():
    rng = np.random.default_rng(1)
    first = [rng.normal(50, 20, n) + rng.normal(0, 3, (3, 1)) for n in (30, 90)]
    second = [x + rng.normal(1, 4, x.shape) + rng.normal(0, 0.5, (3, 1)) for x in first]
    draws = []
    for _ in range(4000):
        seeds = rng.integers(3, size=3)
        gaps = [(a - b)[seeds] for a, b in zip(first, second, strict=True)]
        draws.append(
            np.mean([g[:, rng.integers(g.shape[1], size=g.shape[1])].mean() for g in gaps])
        )
    found = paired_bootstrap(first, second, same_seeds=True)
    assert found[1:] == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.08)
    unpaired = paired_bootstrap(first, second, same_seeds=False)
    assert unpaired.high - unpaired.low > 1.5 * (found.high - found.low)


@pytest.mark.parametrize("parts", [(2, 2), (3, 1)])
def test_tasks_that_share_a_test_set_are_no_more_evidence(tmp_path, lasts, capsys, parts):
    whole, _ = compared(capsys, tmp_path / "runs", "--against=comem")
    for path in tmp_path.glob("runs/*/*/results.json"):
        sets = ["d0"] * parts[0] + ["d1"] * parts[1]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"held_out_data": sets}))
    cut, _ = compared(capsys, tmp_path / "runs", "--against=comem")

    def width(rows):
        low, high = map(float, rows["er"]["95%"].strip("()").split(","))
        return high - low

    assert width(cut) >= width(whole)
    means = {
        method: np.mean(
            [
                [json.loads(path.read_text())["scores"][key] for key in sets]
                for path in tmp_path.glob(f"runs/{method}/*/by_image.json")
            ]
        )
        for method in ("er", "comem")
    }
    assert float(cut["er"]["difference"]) == pytest.approx(means["er"] - means["comem"])


def test_statistics_get_more_decimals_than_scores(tmp_path, lasts, capsys):
    cli.main(["compare", str(tmp_path / "runs"), "--show=sampler/acceptance", "--show=bwt"])
    assert re.search(r" 0\.2500 ± 0\.0000 +-1\.00 ± 0\.00 ", capsys.readouterr().out)


@given(st.text(st.sampled_from("=+-@ \t\r\n,\"'|\\&%$_<>[]*`a猫"), max_size=8))
def test_a_name_stays_text_in_every_format(name):
    rows = [["", "x"], [name, formats.Spread(-1.0, 0.5)]]
    [_, [cell, mean, deviation]] = csv.reader(io.StringIO(formats.as_csv(rows)))
    assert not cell.lstrip().startswith(tuple("=+-@")) and (mean, deviation) == ("-1.0", "0.5")
    assert not name.isprintable() or cell in (name, f"'{name}")

    def bare(line):
        """Less what is escaped."""
        return re.sub(r"\\text\w+\{\}|\$\\pm\$|\\.", "", line)

    [*_, line] = formats.as_markdown(rows).split("\n")
    assert bare(line).count("|") == 3 and not set(bare(line)) & set("<>[]*`&$")
    line = formats.as_latex(rows).split("\n")[4]
    assert bare(line).count("&") == 1 and not set(bare(line)) & set("%$_<>|")
    assert formats.as_text(rows).count("\n") == 2


def test_scores_are_drawn_against_memory_and_against_time(tmp_path):
    def run(name, last, seconds):
        (tmp_path / name).mkdir()
        lines = [{"loss/total": 1}, *({"task/seconds": each} for each in seconds)]
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        results = {"method": name, "last": last, "memory_bytes": 5e5, "statistics": []}
        return [SavedRun(tmp_path / name, results, {}, "", {})]

    groups = {"er": run("er", 70, [2, 3]), "joint": run("joint", 80, [9]), "x": run("x", 60, [])}

    def points(cost_of):
        drawn = plots._costs(groups, "", cost_of).containers
        return [tuple(each[0].get_xydata()[0]) for each in drawn]

    assert points(lambda run: run.seconds) == [(5, 70), (9, 80)]
    assert points(plots._megabytes) == [(0.5, 70), (0.5, 60)]

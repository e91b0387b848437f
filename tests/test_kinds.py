"""Matching and VQA beside retrieval, in one run, as a user meets them."""

import csv
import json
import shutil
import signal

import jax
import numpy as np
import pytest

from comem_jax import Learner, UserError, cli, load_config
from comem_jax.data.examples import Example
from comem_jax.data.scenes.questions import question_task
from comem_jax.data.scenes.statements import matching_task
from comem_jax.data.splits.making import split_by_hash
from comem_jax.main import main
from comem_jax.methods.comem.objective import replay_terms
from comem_jax.model import Model
from comem_jax.serving import asking
from tests.data.benchmark_writers import construct_vl
from tests.support import (
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    quick_config,
    slow,
    with_own_step,
)
from tests.training.trainers import make_trainer, train

pytestmark = pytest.mark.usefixtures("quick_runs")


SIZES = {"train": 48, "val": 0, "test": 24}
COUNT, COLOUR = (question_task(s, "studio", [s], **SIZES) for s in ("count", "color"))
MATCH = matching_task("color", **SIZES)
# Without the generator's terms, the step compiles in a fraction of the time.
LIGHT = {"loss__generator": 0, "loss__hull": 0, "loss__edge": 0, "fusion__hidden": 32}


def write_task(folder, task):
    """Statements as CSV, and questions as JSON Lines."""
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        rows = []
        for index, example in enumerate(getattr(task, split)):
            (folder / (name := f"{split}-{index}.png")).write_bytes(example.image.read_bytes())
            rows += [(name, *pair) for pair in example.pairs]
        if task.kind == "vqa":
            records = ({"image": i, "question": q, "answer": a.given[0]} for i, q, a in rows)
            (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
        else:
            with (folder / f"{split}.csv").open("w", newline="") as file:
                pairs = [(i, s, truth.foil) for i, s, truth in rows if truth.true]
                csv.writer(file).writerows([("image", "positive", "negative"), *pairs])


@pytest.fixture(scope="module")
def root(stream, tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    shutil.copytree(stream / "a", root / "captions")
    for name, task in (("count", COUNT), ("match", MATCH), ("colour", COLOUR)):
        write_task(root / name, task)
    return root


def mixed(root):
    return quick_config(root, data__tasks="count,captions,match,colour", **LIGHT)


@pytest.fixture(scope="module")
def workdir(root, tmp_path_factory):
    Learner(mixed(root), workdir := tmp_path_factory.mktemp("run")).learn_stream()
    return workdir


def test_a_mixed_stream_reports_the_plain_mean_and_each_kind_apart(workdir):
    results = json.loads((workdir / "results.json").read_text())
    final = results["scores"][-1]
    assert results["metrics"] == ["VQA accuracy", "mR", "accuracy", "VQA accuracy"]
    assert results["last"] == pytest.approx(np.mean(final))
    assert results["by_kind"]["vqa"]["last"] == pytest.approx((final[0] + final[3]) / 2)
    assert set(results["summary"]["matching"]) == {"accuracy", "AUROC", "AUPRC", "pairwise"}
    assert results["progress"][0]["last"] == results["scores"][0][0] > 0
    assert results["zero_shot"][0] > 0  # it chooses among the answers by their texts
    fusions = 2 * ((5 * 64 + 2) * 32 + 3 * 64) + (33 + 64) * (2 + 512)
    assert results["trainable_parameters"] == 20_864 + fusions


def test_the_vocabulary_has_no_answer_of_a_later_task(workdir):
    assert [Learner.load(workdir, after=n).results["answers"] for n in (1, 4)] == [3, 9]
    assert Learner.load(workdir).results["scores"][2][3] == 0


@pytest.mark.parametrize("step", [slow(3), 14, slow(34)])
def test_stopped_in_a_task_of_any_kind_it_ends_the_same(root, workdir, tmp_path, monkeypatch, step):
    interrupt_at(monkeypatch, step, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        Learner(mixed(root), tmp_path).learn_stream()
    assert with_own_step(Learner.load(tmp_path)).learn_stream() == Learner.load(workdir).results
    assert_same_state(last_checkpoint(tmp_path), last_checkpoint(workdir))


def test_the_commands_answer_match_and_evaluate(root, workdir, capsys):
    def printed(*arguments):
        assert cli.main([arguments[0], str(workdir), *map(str, arguments[1:])]) == 0
        return capsys.readouterr().out.splitlines()

    learner, image = Learner.load(workdir), root / "colour/test-0.png"
    question = COLOUR.test[0].texts[0]
    assert printed("answer", "--image", image, "--question", question) == [
        learner.answer(image, question)
    ]
    assert printed("answer", "--image", image, "--question", question, "--after=1")[0] in "012"
    assert printed("match", "--image", image, "--text", "the red\nstar") == [
        f"{learner.match(image, 'the red' + chr(10) + 'star'):.4f}\tthe red\\nstar"
    ]
    final = learner.results["scores"][-1]
    assert printed("evaluate", "--data", root / "match")[0].split() == [
        "accuracy",
        f"{final[2]:.2f}",
    ]
    assert printed("evaluate", "--data", root / "colour")[0].endswith(f"{final[3]:.2f}  of 48")


def test_the_scores_are_those_of_the_answers_that_a_user_gets(root, workdir):
    learner = Learner.load(workdir)

    def rows(name, task):
        images = (root / f"{name}/test-{index}.png" for index in range(len(task.test)))
        return [(i, *pair) for i, e in zip(images, task.test, strict=True) for pair in e.pairs]

    questions, statements = rows("colour", COLOUR), rows("match", MATCH)
    answered = np.mean([learner.answer(i, q) == a.given[0] for i, q, a in questions])
    matched = np.mean([(learner.match(i, s) > 0.5) == truth.true for i, s, truth in statements])
    assert learner.results["scores"][-1][2:] == pytest.approx([100 * matched, 100 * answered])
    as_rows = learner.evaluate([(i, q, a.given) for i, q, a in questions])
    assert as_rows["VQA accuracy"] == pytest.approx(100 * answered)
    as_rows = learner.evaluate([(i, s, truth.true) for i, s, truth in statements])
    assert as_rows["accuracy"] == pytest.approx(100 * matched)


def test_many_rows_in_one_call_give_what_each_gives_alone(root, workdir, tmp_path, capsys):
    learner, images = Learner.load(workdir), [root / f"colour/test-{i}.png" for i in (0, 1, 0)]
    texts = ["What color is the star?", "How many are there?", "What color is the circle?"]
    records, chances = learner.answer(images, texts, top=99), learner.match(images, texts)
    assert [r["answer"] for r in records] == list(map(learner.answer, images, texts))
    assert sum(each["probability"] for each in records[0]["top"]) == pytest.approx(1)
    assert chances == pytest.approx(list(map(learner.match, images, texts)), abs=2e-3)
    assert learner.match(images[0], texts[::2]) == pytest.approx(chances[::2], abs=2e-3)
    assert learner.match(images[:1], texts[0]) == pytest.approx(chances[:1], abs=2e-3)
    assert learner.answer([], []) == learner.match([], []) == []
    with pytest.raises(UserError, match="3 images and 2 texts"):
        learner.match(images, texts[:2])

    with (table := tmp_path / "asked.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "question"), *zip(images, texts, strict=True)])
    assert cli.main(["answer", str(workdir), "--data", str(table), "--json"]) == 0
    printed = {row["question"]: row["answer"] for row in json.loads(capsys.readouterr().out)}
    assert printed == {text: r["answer"] for text, r in zip(texts, records, strict=True)}
    assert cli.main(["match", str(workdir), "--image", str(images[0])]) == 1


def test_an_answer_that_was_never_learned_can_be_offered(root, workdir):
    image, offered = [root / "colour/test-0.png"], ["Red", "a zebra", "two"]
    learner, question = Learner.load(workdir), "What color is the star?"
    for model in (learner, Learner.load(workdir, after=0)):
        [found] = model.answer(image, question, answers=offered)
        chances = {each["answer"]: each["probability"] for each in found["top"]}
        assert set(chances) == set(offered) and min(chances.values()) > 0
    [known] = learner.answer(image, question, answers=["red", "2"])
    [more] = learner.answer(image, question, answers=["red", "2", "a zebra"])
    known, more = ({e["answer"]: e["probability"] for e in r["top"]} for r in (known, more))
    assert known["red"] / known["2"] == pytest.approx(more["red"] / more["2"], rel=1e-3)


def test_only_retrieval_moves_the_embeddings(workdir):
    prints = [Learner.load(workdir, after=n).fingerprint for n in range(5)]
    assert prints[0] == prints[1] != prints[2] == prints[3] == prints[4]


def test_a_forgotten_answer_takes_its_embedding_along(workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "run")
    assert cli.main(["forget", str(copy), "--concept", "red"]) == 0
    before, after = (Learner.load(path)._run.model for path in (workdir, copy))
    row = before.labels["vqa"].index("red")
    assert before.task_heads["vqa"].meanings[row].any()
    assert not after.task_heads["vqa"].meanings[row].any()


def test_mistakes_are_named(root, workdir, tmp_path, caplog):
    learner, image = Learner.load(workdir, after=1), root / "colour/test-0.png"
    for call, message in (
        (lambda: learner.match(image, "a star"), "learned no matching task"),
        (lambda: learner.answer(image, " "), "as text"),
        (lambda: learner.evaluate([(image, "a star"), (image, "a star", True)]), "Row 1 mixes"),
        (lambda: learner.evaluate([(image, "a star", 1)]), "True or False, or answers as text"),
        (lambda: learner.learn(root / "match", test=[(image, "a star")]), "in one form"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    learner.export(tmp_path / "model")
    assert "no place for the vqa head" in caplog.text


def share_of_old_answers(tiny, **overrides):
    """How often a question on a count still gets a number, once colours have been learned."""
    config = quick_config(train__epochs=8, fusion__learning_rate=3e-3, **LIGHT, **overrides)
    model = train(make_trainer(tiny, config), [COUNT, COLOUR]).predictor
    pairs = [Example(e.image, (text,)) for e in COUNT.test for text in e.texts]
    return np.mean([r["answer"].isdigit() for r in asking.answer(model, pairs, None, 1)])


def test_new_answers_take_over_old_questions_without_replay(tiny):
    assert share_of_old_answers(tiny, method="finetune") < 0.6
    pooled = {"fusion__head": "pooled", "fusion__trains_embeddings": True}
    assert share_of_old_answers(tiny, method="finetune", **pooled) < 0.1


@pytest.mark.parametrize(
    "method",
    ["comem", "sgp", *(pytest.param(m, marks=pytest.mark.slow) for m in ("quad", "vqacl"))],
)
def test_replay_keeps_new_answers_from_taking_over_old_questions(tiny, method):
    room = {"memory__budget_mb": 1} if method == "vqacl" else {}  # it stores whole images
    assert share_of_old_answers(tiny, method=method, **room) > 0.9


@pytest.mark.parametrize("paired", [True, False])
def test_output_distillation_is_the_kl_on_the_finished_tasks_of_the_heads_own_kind(tiny, paired):
    config = quick_config(memory__paired=paired, memory__budget_mb=1, **LIGHT)
    trainer = make_trainer(tiny, config)
    for task in (MATCH, COUNT):
        stage = trainer.stage(task)
        replay, _ = trainer.method.draw(stage.seeds, 0)
        params, teacher = stage.state.params, stage.state.teacher
        trainer.finish(stage)
    term = jax.jit(lambda *inputs: replay_terms(*inputs, trainer.method.objective)[0]["outputs"])

    def biased(kind):
        """The student, with that head's first label made e times likelier."""
        fusions = jax.tree.map(np.array, params["fusion"])
        fusions[kind].output.get_value()[-1, 0] += 1
        return params | {"fusion": fusions}

    # An untrained head is at even odds, and VQA has no finished task yet.
    expected = np.log((1 + np.e) / 2) - 0.5
    assert term(biased("matching"), teacher, replay) == pytest.approx(expected, abs=0.01)
    unmoved = term(params, Model.of(params), replay)
    assert term(biased("vqa"), teacher, replay) == unmoved == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("name", ["svlc", "vqacl", "clove", "long_stream"])
def test_the_paper_preset_has_none_of_the_additions(name):
    config = load_config(f"configs/{name}.py:paper")
    assert config.data.builtin == load_config(name).data.builtin != "retrieval"
    assert config.loss.poe and not config.memory.paired and config.train.batch_size == 256
    assert not config.fusion.crossed


def test_joint_on_the_scenes_scores_the_unseen_combinations(tmp_path, capsys):
    flags = ["--config=configs/svlc.py:smoke", "--config.method=joint", f"--workdir={tmp_path}"]
    assert main([*flags, "--config.data.tasks=color,shape", "--config.fusion.blind=true"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["unseen"]["tasks"] == ["color", "shape"] and results["progress"] == []
    # The text alone says nothing.
    assert results["last"] == results["unseen"]["summary"]["matching"]["accuracy"] == 50
    assert "matching, unseen: accuracy 50.00" in capsys.readouterr().out
    assert Learner.load(tmp_path).learn_stream() == results


def test_a_resumed_run_keeps_its_order_when_the_texts_behind_it_are_gone(root, tmp_path):
    data = shutil.copytree(root, tmp_path / "data")
    config = quick_config(data, method="finetune", data__order="long_tail_first", data__length=5)
    results = Learner(config, tmp_path / "run").learn_stream()
    assert results["tasks"] != sorted(results["tasks"]) and len(results["tasks"]) == 5
    shutil.rmtree(data / "captions")
    assert Learner(config, tmp_path / "run").learn_stream() == results


def test_a_benchmarks_file_is_scored_without_training_images_and_may_move(tmp_path, caplog):
    def pairs(true, false):
        return [(n, f"{true} {'cat' if n % 2 else 'dog'}", f"{false} fox") for n in range(40)]

    def learner(root):
        return Learner(quick_config(root, method="finetune", **LIGHT), tmp_path / "run")

    files = {"Relation/vg/spatial": pairs("near", "far"), "Attribute/vg/size": pairs("big", "wee")}
    held_out = [n for n in range(40) if split_by_hash(f"VG_100K/{n}.jpg", 0.1) != "train"]
    for name, records in files.items():
        records += [(n, "big fox", "near fox") for n in held_out if "size" in name]
    root = construct_vl(tmp_path / "data", files)
    results = (first := learner(root)).learn_stream()
    first.evaluate(root / "data/Attribute/vg/size.json")
    assert f"training split: {40 - len(held_out)}." in caplog.text

    moved = learner(root.rename(tmp_path / "moved"))
    assert moved.learn_stream() == results and results["unseen"]["tasks"] == ["size"]
    assert all(c.source["path"].endswith("moved") for c in moved._run.board.unseen)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["smoke", "paper"])
@pytest.mark.parametrize("name", ["svlc", "vqacl", "clove", "long_stream"])
def test_each_config_runs_with_no_dataset(tmp_path, name, preset):
    small = {"backbone": "tiny", "data.scenes.train": 40, "data.scenes.test": 16, "train.epochs": 2}
    config = load_config(f"configs/{name}.py:{preset}", small if preset == "paper" else {})
    results = Learner(config, tmp_path).learn_stream()
    assert results["last"] > 0 and results["statistics"][-1]["loss/outputs"] > 0
    assert results["memory_bytes"] <= config.memory.budget_mb * 1e6

"""The built-in matching and VQA scenes, and the long stream that is arranged from others."""

import shutil
from collections import Counter, defaultdict

import pytest

from comem_jax import UserError, load_config
from comem_jax.concepts import RuleParser
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.data.examples import Example, Task
from comem_jax.data.scenes.questions import SKILLS, question_task
from comem_jax.data.scenes.statements import FAMILIES, matching_task
from comem_jax.data.streams import sources
from comem_jax.data.streams.arranging import ArrangedStream
from comem_jax.runs.ordering import ordered
from tests.data.benchmark_writers import pairs, texts
from tests.support import quick_config

SIZES = {"train": 90, "val": 30, "test": 60}


def is_true(statement, scene):
    """From the words alone: each noun phrase must describe an object, in the stated relation."""
    for subject, relation, other in scene.views:
        if statement == f"the {subject.shape} {relation} the {other.shape}":
            return True
        if set(statement.split()[1:]) <= set(str(subject).split()):
            return True
    return False


@pytest.mark.parametrize("family", FAMILIES)
def test_every_statement_is_rightly_labelled_and_as_often_true_as_false(family):
    task = matching_task(family, **SIZES)
    for split in (task.train, task.val, task.test, task.unseen):
        true, false = (Counter(s for s, t in pairs(split) if t.true == v) for v in (True, False))
        assert true and true == false
        for example in split:
            assert all(t.true == is_true(s, example.image.scene) for s, t in example.pairs)
            assert all(truth.foil in example.texts for truth in example.targets if truth.true)


def test_unseen_pairs_are_neither_shown_nor_named_in_any_training_split():
    tasks = [matching_task(family, **SIZES) for family in FAMILIES]

    def shown(split):
        views = (view for t in tasks for e in getattr(t, split) for view in e.image.scene.views)
        return {(view.subject.colour, view.subject.shape) for view in views}

    seen, unseen = shown("train"), shown("unseen")
    assert len(unseen) == 10 and not seen & unseen
    assert {word for pair in unseen for word in pair} <= {word for pair in seen for word in pair}
    said = {text for task in tasks for text in texts(task.train)}
    assert not any(" ".join(pair) in text for pair in unseen for text in said)


def test_knowing_a_questions_words_is_no_better_than_knowing_its_skill():
    task = question_task("all", "studio", SKILLS, train=900, val=0, test=600)

    def accuracy(key):
        votes = defaultdict(Counter)
        for question, answers in pairs(task.train):
            votes[key(question, answers)][answers.given] += 1
        guesses = [votes[key(q, a)].most_common(1)[0][0] == a.given for q, a in pairs(task.test)]
        return sum(guesses) / len(guesses)

    chance = (1 / 5 + 1 / 4 + 1 / 2 + 1 / 2 + 1 / 6 + 1 / 5) / 6
    assert accuracy(lambda question, _: question) == pytest.approx(chance, abs=0.02)
    assert accuracy(lambda _, answers: answers.question_type) == pytest.approx(chance, abs=0.02)


@pytest.mark.parametrize(
    ("config", "changes", "count", "kinds"),
    [
        ("svlc", {}, 5, {"matching"}),
        ("vqacl", {}, 25, {"vqa"}),
        ("vqacl", {"data.vqacl.unseen_group": 0}, 30, {"vqa"}),
        ("clove", {}, 4, {"vqa"}),
        ("clove", {"data.clove.stream": "function"}, 4, {"vqa"}),
        ("long_stream", {}, 18, {"retrieval", "matching"}),
    ],
)
def test_each_config_has_a_stream_that_can_be_found_again(config, changes, count, kinds):
    stream = ArrangedStream(load_config(config, changes).data, {})
    tasks = [stream.to_learn(name) for name in stream.names]
    assert len(tasks) == count and {task.kind for task in tasks} == kinds
    again = sources.reopen(tasks[-1].source)
    assert (again.test, again.unseen) == (tasks[-1].test, tasks[-1].unseen)
    assert any(task.unseen for task in tasks) == (config in ("svlc", "vqacl") and not changes)


def test_parts_divide_the_training_images_and_the_second_stream_is_spread_evenly(stream, tmp_path):
    for name in ("x", "y"):
        shutil.copytree(stream / "a", tmp_path / name)
    arranged = ArrangedStream(
        quick_config(stream, data__interleave=str(tmp_path), data__length=7).data, {}
    )
    assert arranged.names == ["a-1", "x", "a-2", "b-1", "b-2", "y", "c"]
    whole = sources.Stream(quick_config(stream).data).read("a")
    first, second = arranged.to_learn("a-1"), arranged.to_learn("a-2")
    assert len(first.train) == 24 and [*first.train, *second.train] == list(whole.train)
    assert first.test == second.test == whole.test


def test_an_impossible_arrangement_is_refused(stream):
    with pytest.raises(UserError, match="both have a task named 'a'"):
        ArrangedStream(quick_config(stream, data__interleave=str(stream)).data, {})
    with pytest.raises(UserError, match="too few training images to be cut into 50"):
        ArrangedStream(quick_config(stream, data__length=150).data, {}).to_learn("a-1")


def test_the_adversarial_orders():
    captions = {
        "common": ["a dog", "a cat", "a car", "a boat"] * 4,
        "always together": ["a zebra near a tent"] * 4,
        "by chance": ["a dog near a car", "a cat near a boat"],
    }
    tasks = [Task(name, [Example(None, tuple(said))], [], []) for name, said in captions.items()]
    parser = RuleParser(Vocabulary())
    assert ordered(tasks, "long_tail_first", parser)[0] == "always together"
    assert ordered(tasks[::-1], "low_to_high_npmi", parser)[-1] == "always together"

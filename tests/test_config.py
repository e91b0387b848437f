import json

import numpy as np
import pytest
from ml_collections import ConfigDict

from comem_jax import UserError, load_config
from comem_jax.config.loading import check_config, settings_of
from comem_jax.config.stored import changed_settings
from comem_jax.data.examples import Example, Origin, Task
from comem_jax.training.epochs import epochs_of
from tests.support import REPOSITORY


def test_text_is_converted_to_each_settings_type():
    overrides = {
        "memory.budget_mb": "0.25",
        "train.epochs": "3",
        "sampler.dpp": "False",
        "data.tasks": "a,b",
        "cache_gb": 2,
    }
    settings = settings_of(load_config("retrieval", overrides))
    assert [repr(settings[key]) for key in overrides] == ["0.25", "3", "False", "'a,b'", "2.0"]


@pytest.mark.parametrize("preset", ["", ":smoke", ":paper"])
def test_presets_work_with_and_without_the_file(preset, tmp_path, monkeypatch):
    from_file = load_config(f"{REPOSITORY}/configs/retrieval.py{preset}")
    monkeypatch.chdir(tmp_path)
    assert load_config(f"configs/retrieval.py{preset}") == from_file


def test_the_additions_are_on_by_default_and_off_in_the_paper_preset():
    def additions(config):
        memory = config.memory
        return memory.paired, memory.pool_size >= 5, memory.noise, config.replay.span_noise

    assert all(additions(load_config())) and not any(additions(load_config("retrieval:paper")))


def test_loading_twice_shares_nothing():
    load_config().train.epochs = 999
    assert load_config().train.epochs != 999


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.epoch", "3", "no setting train.epoch. Did you mean train.epochs"),
        ("train", "3", "no setting train"),
        ("train.epochs", "2.5", "a whole number, not '2.5'"),
        ("train.epochs", True, "a whole number"),
        ("train.epochs", "0", "above 0"),
        ("train.learning_rate", "nan", "finite"),
        *(("train.epochs_for", text, "as in maps=6") for text in ("6", "a=0", "a=x", "a=1,A=2")),
        ("train.batch_size", 10**9, "at most 1,048,576"),
        ("cache_gb", "1e300", "more than can be computed with"),
        ("memory.budget_mb", 10**400, "takes a number"),
        ("seed", "-1", "0 or more"),
        ("sampler.dpp", "maybe", "true or false"),
        ("method", "sgd", "Choose from: comem, finetune, joint"),
        ("gate.confidence", "60", "at most 1"),
        ("replay.samples", "1", "at least 2"),
        ("rivals.lwf.temperatur", "1", "Did you mean rivals.lwf.temperature"),
        ("rivals.lwf.temperature", "0", "above 0"),
        ("rivals.cclip.hidden", "0", "above 0"),
        *((f"rivals.{key}", 10**9, "at most 1,048,576") for key in ("ctp.queue", "cclip.hidden")),
        *(
            (f"rivals.{key}", "2", r"at most 1\.")
            for key in ("wise_ft.share", "cclip.share", "zaf.rate")
        ),
        ("memory.edge_share", "0.9", "sum to less than 1"),
        ("sampler.max_anchors", "3", "at least sampler.max_nodes"),
    ],
)
def test_a_bad_setting_is_named(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config("retrieval", {key: value})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("retrieval:fast", "Choose from: smoke, private, paper"),
        ("mine/retrieval.py", "no config file"),
        ("Makefile", "Python file"),
    ],
)
def test_a_bad_config_name_is_named(spec, message, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    with pytest.raises(UserError, match=message):
        load_config(spec)


def test_a_users_file_is_checked_too(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from comem_jax import load_config\n"
        "def get_config():\n"
        "    config = load_config().unlock()\n"
        "    config.train.epocs = 3\n"
        "    return config\n"
    )
    with pytest.raises(UserError, match=r"no setting train\.epocs"):
        load_config(str(tmp_path / "mine.py"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.train.epoch = 3", "line 4: .*epoch"),
        ("config.train.epochs = 2.5", "line 4: TypeError"),
        ("config.train.epochs = 3", "returns a config"),
        ("config.train.epochs = ", "SyntaxError"),
    ],
)
def test_a_mistake_in_a_config_file_is_one_message(tmp_path, body, message):
    start = "from comem_jax import load_config\ndef get_config():\n    config = load_config()\n"
    (tmp_path / "mine.py").write_text(f"{start}    {body}\n")
    with pytest.raises(UserError, match=f"mine.py.*{message}"):
        load_config(str(tmp_path / "mine.py"))


def test_numpy_numbers_are_numbers():
    config = load_config(overrides={"train.learning_rate": np.float32(0.5), "seed": np.int64(3)})
    assert (config.train.learning_rate, type(config.seed)) == (0.5, int)


def test_a_config_that_was_written_out_before_a_setting_existed_still_works():
    stored = json.loads((REPOSITORY / "tests/fixtures/format-1/run/config.json").read_text())
    config = ConfigDict(stored).lock()
    check_config(config)
    assert config.fusion.to_dict() == load_config().fusion.to_dict() and config.train.epochs == 3
    assert config.data.vqacl.by_group and config.is_locked


def test_a_run_from_before_the_fusion_heads_still_matches_its_preset():
    for preset in ("retrieval", "retrieval:smoke", "retrieval:paper"):
        stored = (config := load_config(preset)).to_dict()
        del stored["fusion"], stored["loss"]["outputs"]
        assert not changed_settings(stored, config)
    assert "fusion.spread" in changed_settings(config.to_dict() | {"fusion": {}}, config)


@pytest.mark.parametrize(
    ("name", "scale", "tokens", "epochs"),
    [
        ("retrieval", 1, 64_000, {"coco": 5, "flickr": 5, "iapr": 6, "rsicd": 6, "ecommerce": 6}),
        ("svlc", 1, 64_000, {"vl_checklist": 4}),
        ("vqacl", 0.6, 48_000, {"vqacl": 4}),
        ("clove", 0.6, 48_000, {"clove": 4}),
        ("long_stream", 1, 64_000, {"coco": 5, "rsicd": 6, "vl_checklist": 4}),
    ],
)
def test_the_paper_preset_is_appendix_a_1_2(name, scale, tokens, epochs):
    config = load_config(f"{name}:paper")
    student = [config[section].learning_rate for section in ("train", "trunk", "fusion")]
    assert student == pytest.approx([5e-5 * scale] * 3)
    assert config.replay.aggregator_rate == pytest.approx(1e-4 * scale)
    assert config.replay.generator_rate == pytest.approx(2e-4 * scale)
    assert config.memory.budget_mb == pytest.approx(tokens * 768 * 2 / 1e6, rel=0.01)
    assert (config.tune, config.trunk.blocks, config.verifier.temperature) == ("full", 0, 0.07)
    assert (config.train.batch_size, config.sampler.subgraphs * config.replay.samples) == (256, 128)
    for format_, count in epochs.items():
        kind = "matching" if format_ == "vl_checklist" else "retrieval"
        task = Task("mine", [Example(None, ("a star",))], [], [], origin=Origin(format_), kind=kind)
        assert epochs_of(task, config.train) == count


def test_a_tasks_epochs_go_by_its_name_before_its_format_and_kind():
    train = load_config(overrides={"train.epochs_for": "retrieval=2, csv = 3,My Maps=4"}).train

    def epochs(name, format_, **source):
        task = Task(name, [Example(None, ("a star",))], [], [], source, Origin(format_))
        return epochs_of(task, train)

    assert [epochs("my maps", "csv"), epochs("shoes", "csv"), epochs("shoes", "json")] == [4, 3, 2]
    assert epochs("my maps-2", "csv", part_of="my maps") == 4


def test_epochs_that_the_user_gives_hold_for_every_task():
    assert not load_config("retrieval:paper", {"train.epochs": 1}).train.epochs_for

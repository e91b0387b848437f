"""On an existing workdir, a setting that the user did not name is the run's own."""

import copy
import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from comem_jax import Learner, UserError, load_config
from comem_jax.config.loading import naming_all, settings_of
from comem_jax.config.resuming import former_values, with_own_settings
from comem_jax.config.stored import changed_settings
from comem_jax.main import main
from comem_jax.presets.retrieval import PRESETS
from comem_jax.runs.sweeps import as_begun, differences, read_sweep
from tests.support import REPOSITORY, slow

pytestmark = pytest.mark.usefixtures("quick_runs")


STORED = REPOSITORY / "tests/fixtures/format-2-commands"  # never regenerate these
RELEASED = json.loads((STORED / "presets.json").read_text())
RELEASED_DEFAULTS = RELEASED.pop("defaults")


def resumed(config, stored_spec, **stored_overrides):
    """The settings that a run goes on with, and those that it refuses."""
    stored = load_config(stored_spec, stored_overrides).to_dict()
    config = with_own_settings(config, stored)
    return settings_of(config), list(changed_settings(stored, config))


@pytest.mark.parametrize("name", [slow("lora"), slow("vqa"), slow("private"), "paper"])
def test_the_command_of_a_released_run_resumes_it(name, tmp_path, monkeypatch):
    """Each was stopped one step before its end."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    expected = json.loads((STORED / f"{name}.json").read_text())
    learner = Learner.load(name)
    assert expected["results"].items() <= learner.results.items()
    np.testing.assert_allclose(learner.embed_texts(["a red star"]), expected["before"], atol=1e-4)

    assert main(expected["command"]) == 0
    learner, stored = Learner.load(name), json.loads((STORED / name / "config.json").read_text())
    assert learner.results["stages"] == ["first", "second"]
    assert not changed_settings(stored, learner._run.config)
    found = learner.embed_texts(["a red star"])
    assert np.abs(found - expected["after"]).max() < np.abs(found - expected["before"]).max() / 10


@pytest.mark.parametrize("spec", RELEASED)
@pytest.mark.parametrize(
    "flags", [{}, {"backbone": "tiny", "train.epochs": 2}, {"tune": "full"}], ids=str
)
def test_every_released_preset_keeps_its_settings(spec, flags):
    own = RELEASED_DEFAULTS | RELEASED[spec] | flags
    stored, config = unflatten_dict(own, sep="."), load_config(spec, flags)
    for given in (config, copy.deepcopy(config)):
        found = with_own_settings(given, stored)
        assert own.items() <= settings_of(found).items() and not changed_settings(stored, found)
    assert not differences(stored, naming_all(config, former_values(config, stored)))


@pytest.mark.parametrize("spec", ["retrieval", "retrieval:smoke"])
def test_a_flag_that_is_left_out_keeps_its_value_and_the_run_says_so(spec, caplog):
    flags = {"seed": 7, "train.epochs": 2, "keep_features": False, "data.root": "/data"}
    settings, refused = resumed(load_config(spec), "retrieval:smoke", **flags)
    assert not refused and flags.items() <= settings.items() and settings["backbone"] == "tiny"
    assert "keep_features=False" in caplog.text and "seed=7" in caplog.text


def test_a_named_setting_is_refused_even_at_its_default():
    assert resumed(load_config(overrides={"seed": 42}), "retrieval", seed=7)[1] == ["seed"]
    (edited := load_config()).train.epochs = 3
    assert resumed(edited, "retrieval", seed=7)[1] == ["train.epochs"]


@pytest.mark.parametrize(
    ("spec", "stored", "key"),
    [
        ("retrieval:private", "retrieval", "memory.noise"),
        ("retrieval:private", "retrieval:smoke", "memory.noise"),
        ("retrieval:paper", "retrieval:private", "tune"),
        ("vqacl:smoke", "retrieval:smoke", "data.builtin"),
    ],
)
def test_another_preset_or_config_is_refused(spec, stored, key):
    assert key in resumed(load_config(spec), stored)[1]


def test_the_list_of_tasks_goes_with_the_data():
    def data(given, **stored):
        own = {"data.root": "/data", "data.tasks": "a"} | stored
        settings = resumed(load_config(overrides=given), "retrieval", **own)[0]
        return settings["data.root"], settings["data.tasks"]

    assert data({}) == ("/data", "a")
    assert data({"data.root": "/data"}) == ("/data", "")
    assert data({}, **{"data.caption_column": "title"}) == ("", "")


def test_secret_noise_is_never_dropped():
    nearly = PRESETS["private"] | {"memory.secret_noise": False}
    refused = resumed(load_config("retrieval:private"), "retrieval", **nearly)[1]
    assert refused == ["memory.secret_noise"]


def test_naming_the_runs_own_epochs_changes_nothing():
    assert not resumed(load_config("retrieval:paper", {"train.epochs": 5}), "retrieval:paper")[1]


@pytest.mark.parametrize(
    ("spec", "own", "refused"),
    [("retrieval:paper", {}, []), ("retrieval", {"train.batch_size": 8}, ["train.batch_size"])],
)
def test_a_sweep_keeps_what_its_preset_was_and_nothing_else(tmp_path, spec, own, refused):
    (path := tmp_path / "sweep.toml").write_text(f'config = "{spec}"\nseeds = [42, 43]')
    stored = unflatten_dict(RELEASED_DEFAULTS | RELEASED[spec] | own, sep=".")
    (begun := tmp_path / "default/seed-42").mkdir(parents=True)
    (begun / "config.json").write_text(json.dumps(stored))
    first, second = as_begun(read_sweep(path), str(tmp_path))
    assert [change.split()[0] for change in differences(stored, first.config)] == refused
    assert list(changed_settings(stored, with_own_settings(first.config, stored))) == refused
    assert list(changed_settings(first.config.to_dict(), second.config)) == ["seed"]


def test_a_learner_refuses_a_named_default(tmp_path):
    workdir = shutil.copytree(STORED / "paper", tmp_path / "run")
    with pytest.raises(UserError, match=r"tune \('head' there, 'full' here\)"):
        Learner(load_config("retrieval:paper", {"tune": "full"}), workdir)

"""What each `comem` command does: a thin layer over the modules beside this one."""

import json
import logging
from argparse import Namespace
from collections.abc import Sequence

from etils import epath

from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.common.files import check_replaceable, write_files
from comem_jax.config.loading import load_config, settings_of
from comem_jax.data.streams.sources import read_options
from comem_jax.devices import hosts
from comem_jax.learner import Learner
from comem_jax.memory import SamplerSettings
from comem_jax.privacy import auditing, forgetting
from comem_jax.report import comparison, memory_views, runs
from comem_jax.report.formats import FORMATS, as_csv, as_text
from comem_jax.report.table import scores_text
from comem_jax.runs import inspecting, sweeps
from comem_jax.runs.checking import check_data, report_text
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir
from comem_jax.serving.index import Index

logger = logging.getLogger(__name__)


def learn(options: Namespace) -> None:
    """Learn one more task, in a new run or a saved one."""
    workdir, exists = options.workdir, bool(Workdir(options.workdir).checkpoints.marks())
    if options.after is not None and not options.start_from:
        raise UserError("--after needs --start-from, so that the run's later tasks are not lost.")
    if options.start_from and options.config:
        raise UserError("--start-from brings its run's config. Change it with --config.KEY=VALUE.")
    if not options.data.exists():
        raise UserError(f"--data {options.data} does not exist. Give a task's folder or file.")

    if options.start_from:
        learner = Learner.load(options.start_from, after=options.after, overrides=options.overrides)
        if exists and _starts_from(workdir, learner):  # the same command, run again
            learner = Learner.load(workdir, overrides=options.overrides)
        else:
            learner.save(workdir)
    elif exists and not options.config:
        learner = Learner.load(workdir, overrides=options.overrides)
    else:
        learner = Learner(load_config(options.config or "retrieval", options.overrides), workdir)
    learner.learn(options.data, name=options.name, watch=options.watch)
    print(learner)


def evaluate(options: Namespace) -> None:
    """Score the model on any data."""
    scores = _load(options).evaluate(options.data, split=options.split)
    print(json.dumps(scores) if options.json else scores_text(scores))


def answer(options: Namespace) -> None:
    """Answer a question about an image."""
    print(printable(_load(options).answer(options.image, options.question)))


def match(options: Namespace) -> None:
    """Give the probability that each statement is true of an image."""
    learner = _load(options)
    for text in options.text:
        print(f"{learner.match(options.image, text):.4f}\t{printable(text)}")


def embed(options: Namespace) -> None:
    """Write embeddings, with the fingerprint of the model that made them."""
    if options.out.suffix != ".npz":
        raise UserError(f"--out {options.out} must end in .npz.")
    if not options.overwrite:
        hosts.from_lead(check_replaceable)(options.out, Index.is_at)
    index = _collection(_load(options), options)
    hosts.from_lead(index.write)(options.out)
    print(f"Wrote {len(index.names)} {index.kind} to {options.out}, by model {index.fingerprint}.")


def search(options: Namespace) -> None:
    """Find the images that best fit a text, or the texts that best fit an image."""
    if options.top < 1:
        raise UserError(f"--top {options.top} must be at least 1.")
    learner = _load(options)
    query = (
        learner.embed_images([options.image])
        if options.image
        else learner.embed_texts([options.text])
    )
    index = Index.read(options.index, learner) if options.index else _collection(learner, options)
    is_across = bool(options.image) == (index.kind == "texts")  # the discounts are for that alone
    hubs = learner._run.trainer.ranker.hubs if is_across else None
    for score, name in index.nearest(query[0], options.top, hubs):
        print(f"{score:.4f}\t{printable(name)}")


def export(options: Namespace) -> None:
    """Write a folder that transformers' AutoModel and AutoProcessor load."""
    _load(options).export(options.out)
    print(f"Exported to {options.out}.")


def check(options: Namespace) -> None:
    """Read a task, or a folder of them, and report what a run would find."""
    reports = check_data(options.data, load_config(options.config, options.overrides))
    print(json.dumps(reports) if options.json else "\n\n".join(map(report_text, reports)))
    if stopping := [report["name"] for report in reports if report["error"]]:
        raise UserError(f"A run would stop at: {', '.join(stopping)}. Each report says why.")


def sweep(options: Namespace) -> None:
    """Run a grid of settings by seeds. The same command resumes."""
    everything = sweeps.read_sweep(options.file, options.config, options.overrides)
    trials, out = (
        sweeps.part_of(everything, options.part),
        options.out or f"runs/{options.file.stem}",
    )
    if options.dry_run:
        print("\n".join(f"{out}/{t.folder}\t{printable(t.variant)}" for t in trials))
        return
    trials = sweeps.part_of(sweeps.as_begun(everything, out), options.part)
    sweeps.run_trials(trials, out, lambda _: not options.discard_models)
    if len(trials) == len(everything):
        with runs.blaming_results([out]):
            groups = _groups(list(dict.fromkeys(f"{out}/{trial.folder}" for trial in trials)))
            print(as_text(comparison.comparison(groups)))


def compare(options: Namespace) -> None:
    """Put runs side by side: the mean and deviation over seeds, and a test of each difference."""
    with runs.blaming_results(options.workdirs):
        groups = _groups(options.workdirs)
        rows = comparison.comparison(groups, options.against, options.show)
    print(FORMATS[options.format][1](rows))
    if options.out:
        from comem_jax.report.plots.comparison import (
            comparison_plots,  # Matplotlib is slow to import
        )

        tables = {f"table.{suffix}": write(rows) + "\n" for suffix, write in FORMATS.values()}
        with runs.blaming_results(options.workdirs):
            files: dict[str, str | bytes] = {**tables, **comparison_plots(groups)}
        folder = epath.Path(options.out).expanduser()
        is_ours = all((folder / name).exists() for name in tables)  # in all four formats
        for name in () if options.overwrite else files:
            check_replaceable(folder / name, lambda _: is_ours)
        write_files(folder, files)


def report(options: Namespace) -> None:
    """Write a run's report.html and plots again."""
    inspecting.rebuild_report(workdir := Workdir(options.workdir))
    print(f"Wrote {workdir.path / 'report.html'} and {workdir.path / 'plots'}.")


def memory(options: Namespace) -> None:
    """Read the concept graph: a summary, a concept, what is rehearsed, or all of it as a file."""
    atlas, config = inspecting.saved_memory(Workdir(options.workdir), options.after)
    if options.concept is not None:
        print("\n\n".join(memory_views.detail(atlas, v) for v in atlas.find(options.concept)))
    elif options.sample is not None:
        settings = SamplerSettings(**config.sampler)
        print("\n".join(memory_views.subgraphs(atlas, settings, options.sample, config.seed)))
    elif path := options.graphml or options.csv:
        is_graph = bool(options.graphml)
        content = (
            memory_views.graphml(atlas)
            if is_graph
            else as_csv(memory_views.concept_rows(atlas)) + "\n"
        )
        if not options.overwrite:
            check_replaceable(path, lambda old: memory_views.is_export(old.read_bytes()))
        write_files(path.parent, {path.name: content})
        print(f"Wrote {len(atlas.concepts):,} concepts to {path}.")
    else:
        print(memory_views.summary(atlas))


def audit(options: Namespace) -> None:
    """Measure what the memory gives away about the images that were trained on."""
    found = auditing.audit(_load(options)._run, options.trained, options.unseen)
    print(json.dumps(found) if options.json else auditing.audit_text(found))


def forget(options: Namespace) -> None:
    """Remove concepts or tasks from the memory, in every checkpoint. This cannot be undone."""
    if not (options.concept or options.task):
        raise UserError("Say what to forget, with --concept WORD or --task NAME.")
    for line in forgetting.forget(Workdir(options.workdir), options.concept, options.task):
        print(printable(line))


@hosts.from_lead
def _groups(folders: Sequence[str]) -> runs.Groups:
    groups = comparison.ranked(runs.grouped(runs.find_runs(folders, settings_of(load_config()))))
    for warning in comparison.mismatches(groups):
        logger.warning("warning: %s", printable(warning))
    return groups


def _load(options: Namespace) -> Learner:
    return Learner.load(options.workdir, after=options.after, overrides=options.overrides)


def _starts_from(workdir: str, origin: Learner) -> bool:
    tasks = len(origin.results["stages"])
    if Mark(tasks) not in Workdir(workdir).checkpoints.marks():
        return False
    return Learner.load(workdir, after=tasks).fingerprint == origin.fingerprint


def _collection(learner: Learner, options: Namespace) -> Index:
    reading = read_options(load_config(overrides=options.overrides).data)
    if options.images:
        return Index.of_images(learner, options.images, reading)
    return Index.of_texts(learner, options.texts, reading)

"""The commands that look into data and runs, or edit them. `flags.py` says what each does."""

import json
import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.common.files import check_replaceable, write_files
from comem_jax.config.loading import load_config, settings_of
from comem_jax.devices import hosts
from comem_jax.memory import SamplerSettings
from comem_jax.privacy import auditing, exports, findings, forgetting
from comem_jax.report import comparison, memory_views, runs
from comem_jax.report.formats import FORMATS, as_csv, as_text
from comem_jax.report.moved import WITH_EXAMPLES
from comem_jax.runs import inspecting, sweeps
from comem_jax.runs.checking import check_data, report_text
from comem_jax.runs.opening import OpenRun
from comem_jax.runs.storage.workdir import Workdir

logger = logging.getLogger(__name__)


def check(options: Namespace) -> None:
    config = load_config(options.config, options.overrides)
    reports = check_data(options.data, config, estimate=not options.no_estimate)
    print(json.dumps(reports) if options.json else "\n\n".join(map(report_text, reports)))
    if stopping := [report["name"] for report in reports if report["error"]]:
        raise UserError(f"A run would stop at: {', '.join(stopping)}. Each report says why.")


def sweep(options: Namespace) -> None:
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
    inspecting.rebuild_report(workdir := Workdir(options.workdir), options.examples)
    if options.examples:
        print(f"Wrote {workdir.path / WITH_EXAMPLES}, which holds some of your data.")
    else:
        print(f"Wrote {workdir.path / 'report.html'} and {workdir.path / 'plots'}.")


def memory(options: Namespace) -> None:
    atlas, config = inspecting.saved_memory(Workdir(options.workdir), options.after)
    if options.concept is not None:
        print("\n\n".join(memory_views.detail(atlas, v) for v in atlas.find(options.concept)))
    elif options.sample is not None:
        settings = SamplerSettings(**config.sampler)
        lines = memory_views.subgraphs(atlas, settings, options.sample, config.seed)
        print("\n".join(lines) or "The memory has no anchor, so nothing is replayed.")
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
    if exports.is_export(folder := Path(options.workdir).expanduser()):
        if options.after is not None:
            raise UserError("An export has one model. Drop --after, or give the run's workdir.")
        found = exports.audit_export(folder, options.trained, options.unseen, options.overrides)
    else:
        run = OpenRun.load(options.workdir, options.after, options.overrides).run
        found = auditing.audit(run, options.trained, options.unseen)
    print(json.dumps(found) if options.json else findings.audit_text(found))


def forget(options: Namespace) -> None:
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

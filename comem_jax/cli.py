"""The `comem` command: a thin layer over `Learner`."""

import argparse
import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from comem_jax import hosts
from comem_jax.checking import check_data, report_text
from comem_jax.config import load_config
from comem_jax.data.sources import read_options
from comem_jax.display import printable
from comem_jax.index import Index
from comem_jax.learner import Learner
from comem_jax.report.table import scores_text
from comem_jax.terminal import CONFIG_HELP, parse_with_overrides, run_command
from comem_jax.training.checkpoints import Mark
from comem_jax.training.workdir import Workdir
from comem_jax.types import UserError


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
    for cosine, name in index.nearest(query[0], options.top):
        print(f"{cosine:.4f}\t{printable(name)}")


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="comem", description="Keep adapting an image-text model, without forgetting."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Namespace], None], on_a_run: bool = True) -> argparse.ArgumentParser:
        text = run.__doc__
        sub = commands.add_parser(
            run.__name__, help=text, description=text, epilog=CONFIG_HELP, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        if on_a_run:
            sub.add_argument("workdir", help="the run's folder")
            sub.add_argument(
                "--after", type=int, metavar="N", help="take the model after task N, not the newest"
            )
        return sub

    def collection(sub: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
        group = sub.add_mutually_exclusive_group(required=True)
        group.add_argument("--images", type=Path, metavar="DIR", help="a folder of images")
        group.add_argument(
            "--texts", type=Path, metavar="PATH", help="a file with a text a line, or a task"
        )
        return group

    sub = command(check, on_a_run=False)
    sub.add_argument("data", help="a task's folder or file, or a folder of tasks")
    sub.add_argument("--config", default="retrieval", metavar="FILE[:PRESET]")
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command(learn)
    sub.add_argument("--data", type=Path, required=True, help="the task's folder or file")
    sub.add_argument("--name", help="the task's domain (default: the folder's name)")
    sub.add_argument(
        "--watch", action="append", default=[], metavar="DATA", help="also score this set"
    )
    sub.add_argument("--config", metavar="FILE[:PRESET]", help="for a new run (default: retrieval)")
    sub.add_argument("--start-from", metavar="WORKDIR", help="begin as a copy of that run")

    sub = command(evaluate)
    sub.add_argument("--data", type=Path, required=True, help="a task's folder, or one file")
    sub.add_argument("--split", default="test", choices=("train", "val", "test"))
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command(answer)
    sub.add_argument("--image", type=Path, required=True, metavar="FILE")
    sub.add_argument("--question", required=True)

    sub = command(match)
    sub.add_argument("--image", type=Path, required=True, metavar="FILE")
    sub.add_argument("--text", action="append", required=True, help="a statement; may be repeated")

    sub = command(embed)
    collection(sub)
    sub.add_argument("--out", type=Path, required=True, metavar="FILE.npz")

    sub = command(search)
    query = sub.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", help="the text to look for")
    query.add_argument("--image", type=Path, metavar="FILE", help="the image to look for")
    collection(sub).add_argument(
        "--index", type=Path, metavar="FILE.npz", help="from `comem embed`"
    )
    sub.add_argument("--top", type=int, default=10, help="how many to print (default: 10)")

    command(export).add_argument("out", help="a new folder")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_with_overrides(_parser(), arguments)
    return run_command(lambda: options.run(options))

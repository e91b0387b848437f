"""The `comem` command's flags."""

import argparse
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from comem_jax.cli import commands
from comem_jax.cli.terminal import CONFIG_HELP, parse_with_overrides, run_command
from comem_jax.report.formats import FORMATS

_WORKDIR = "the run's folder"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="comem", description="Keep adapting an image-text model, without forgetting."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[Namespace], None], on_a_run: bool = True, has_settings: bool = True
    ) -> argparse.ArgumentParser:
        text, epilog = run.__doc__, CONFIG_HELP if has_settings else None
        sub = subparsers.add_parser(
            run.__name__, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(run=run, has_settings=has_settings)
        if on_a_run:
            sub.add_argument("workdir", help=_WORKDIR)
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

    def overwriting(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--overwrite", action="store_true", help="replace files that this did not write"
        )

    sub = command(commands.check, on_a_run=False)
    sub.add_argument("data", help="a task's folder or file, or a folder of tasks")
    sub.add_argument("--config", default="retrieval", metavar="FILE[:PRESET]")
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command(commands.learn)
    sub.add_argument("--data", type=Path, required=True, help="the task's folder or file")
    sub.add_argument("--name", help="the task's domain (default: the folder's name)")
    sub.add_argument(
        "--watch", action="append", default=[], metavar="DATA", help="also score this set"
    )
    sub.add_argument("--config", metavar="FILE[:PRESET]", help="for a new run (default: retrieval)")
    sub.add_argument("--start-from", metavar="WORKDIR", help="begin as a copy of that run")

    sub = command(commands.evaluate)
    sub.add_argument("--data", type=Path, required=True, help="a task's folder, or one file")
    sub.add_argument("--split", default="test", choices=("train", "val", "test"))
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command(commands.answer)
    sub.add_argument("--image", type=Path, required=True, metavar="FILE")
    sub.add_argument("--question", required=True)

    sub = command(commands.match)
    sub.add_argument("--image", type=Path, required=True, metavar="FILE")
    sub.add_argument("--text", action="append", required=True, help="a statement; may be repeated")

    sub = command(commands.embed)
    collection(sub)
    sub.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    overwriting(sub)

    sub = command(commands.search)
    query = sub.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", help="the text to look for")
    query.add_argument("--image", type=Path, metavar="FILE", help="the image to look for")
    collection(sub).add_argument(
        "--index", type=Path, metavar="FILE.npz", help="from `comem embed`"
    )
    sub.add_argument("--top", type=int, default=10, help="how many to print (default: 10)")

    command(commands.export).add_argument("out", help="a new folder")

    sub = command(commands.sweep, on_a_run=False)
    sub.add_argument("file", type=Path, help="the sweep, in TOML; configs/sweeps/ has some")
    sub.add_argument(
        "--out", metavar="DIR", help="for the runs (default: runs/ and the file's name)"
    )
    sub.add_argument("--config", metavar="FILE[:PRESET]", help="in place of the sweep's own")
    sub.add_argument("--part", default="1/1", metavar="I/N", help="only the I-th of N shares")
    sub.add_argument(
        "--discard-models", action="store_true", help="keep finished runs' scores only"
    )
    sub.add_argument("--dry-run", action="store_true", help="list the runs")

    sub = command(commands.compare, on_a_run=False, has_settings=False)
    sub.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="runs, or folders of runs")
    sub.add_argument("--format", default="text", choices=FORMATS)
    sub.add_argument("--against", metavar="ROW", help="test against this row, not the best")
    sub.add_argument(
        "--show", action="append", default=[], metavar="KEY", help="a column for another figure"
    )
    sub.add_argument("--out", metavar="DIR", help="write the table in every format, and plots")
    overwriting(sub)

    command(commands.report, on_a_run=False, has_settings=False).add_argument(
        "workdir", help=_WORKDIR
    )

    overwriting(sub := command(commands.memory, has_settings=False))
    view = sub.add_mutually_exclusive_group()
    view.add_argument("--concept", metavar="NAME", help="its tasks, neighbours and anchors")
    view.add_argument("--sample", type=int, metavar="N", help="N rehearsed subgraphs, in words")
    view.add_argument("--graphml", type=Path, metavar="FILE", help="export the graph")
    view.add_argument("--csv", type=Path, metavar="FILE", help="export the concepts")

    sub = command(commands.audit)
    sub.add_argument("--trained", type=Path, metavar="DATA", help="default: each task's own")
    sub.add_argument("--unseen", type=Path, metavar="DATA", help="like data, never trained on")
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command(commands.forget, on_a_run=False, has_settings=False)
    sub.add_argument("workdir", help=_WORKDIR)
    sub.add_argument(
        "--concept", action="append", default=[], metavar="WORD", help="may be repeated"
    )
    sub.add_argument("--task", action="append", default=[], metavar="NAME", help="or its number")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_with_overrides(parser := _parser(), arguments)
    if options.overrides and not options.has_settings:
        parser.error(f"{options.run.__name__} takes no --config.KEY settings")
    return run_command(lambda: options.run(options))

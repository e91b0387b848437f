"""The `comem` command's flags. A command's own code is imported only once they are right."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from comem_jax.cli.terminal import CONFIG_HELP, parse_with_overrides, run_command
from comem_jax.report.formats import FORMATS

_WORKDIR = "the run's folder"
_SUMMARIES = {
    "learn": "Learn one more task, in a new run or a saved one.",
    "evaluate": "Score the model on any data.",
    "classify": "Give the likeliest class of each image, and its probability.",
    "segment": "Write each image's mask at its own size, and an overlay to look at.",
    "answer": "Answer questions about images.",
    "match": "Give the probability that each statement is true of an image.",
    "embed": "Write an index of embeddings, or bring an old one to the model without its images.",
    "search": "Find the images that best fit a text, or the texts that best fit an image.",
    "export": "Write a folder that transformers loads, or one for ONNX Runtime.",
    "check": "Read a task, or a folder of them, and report what a run would find.",
    "sweep": "Run a grid of settings by seeds. The same command resumes.",
    "compare": "Put runs side by side, with the spread over seeds and a test of each gap.",
    "report": "Write a run's report.html and plots again.",
    "memory": "Read the concept graph: a summary, a concept, what is replayed, or all as a file.",
    "audit": "Measure what a run, or an export, gives away about the images it was trained on.",
    "forget": "Remove concepts or tasks from every checkpoint's memory. This cannot be undone.",
}
_MODULES = {
    "model_commands": ("learn", "evaluate", "classify", "segment", "answer", "match", "export"),
    "index_commands": ("embed", "search"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="comem", description="Keep adapting an image-text model, without forgetting."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, on_a_run: bool = True, has_settings: bool = True
    ) -> argparse.ArgumentParser:
        text, epilog = _SUMMARIES[name], CONFIG_HELP if has_settings else None
        sub = subparsers.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(command=name, has_settings=has_settings)
        if on_a_run:
            sub.add_argument("workdir", help=_WORKDIR)
            sub.add_argument(
                "--after",
                type=int,
                metavar="N",
                help="take the model after task N; 0 is the pretrained one",
            )
        return sub

    def collection(
        sub: argparse.ArgumentParser, required: bool
    ) -> argparse._MutuallyExclusiveGroup:
        group = sub.add_mutually_exclusive_group(required=required)
        group.add_argument("--images", type=Path, metavar="DIR", help="a folder of images")
        group.add_argument(
            "--texts", type=Path, metavar="PATH", help="a file with a text a line, or a task"
        )
        return group

    def choices(sub: argparse.ArgumentParser, flag: str, each: str) -> None:
        text = f"{each} a line (default: all that were learned)"
        sub.add_argument(flag, type=Path, metavar="FILE", help=text)

    def asking(name: str, flag: str, each: str) -> argparse.ArgumentParser:
        group = (sub := command(name)).add_mutually_exclusive_group(required=True)
        group.add_argument("--image", type=Path, metavar="FILE")
        group.add_argument("--data", type=Path, metavar="FILE", help="a table of images and texts")
        sub.add_argument(flag, action="append", help=f"{each} about --image; may be repeated")
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    def overwriting(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--overwrite", action="store_true", help="replace files that this did not write"
        )

    sub = command("check", on_a_run=False)
    sub.add_argument("data", help="a task's folder or file, or a folder of tasks")
    sub.add_argument("--config", default="retrieval", metavar="FILE[:PRESET]")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--no-estimate", action="store_true", help="do not load and time the model")

    sub = command("learn")
    sub.add_argument("--data", type=Path, required=True, help="the task's folder or file")
    sub.add_argument("--name", help="the task's domain (default: the folder's name)")
    sub.add_argument(
        "--watch", action="append", default=[], metavar="DATA", help="also score this set"
    )
    sub.add_argument("--config", metavar="FILE[:PRESET]", help="for a new run (default: retrieval)")
    sub.add_argument(
        "--require-better",
        action="store_true",
        help="unless the verdict is better, leave the run as it was and exit with 3",
    )
    sub.add_argument("--start-from", metavar="WORKDIR", help="begin as a copy of that run")

    sub = command("evaluate")
    sub.add_argument("--data", type=Path, required=True, help="a task's folder, or one file")
    sub.add_argument("--split", default="test", choices=("train", "val", "test"))
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command("classify")
    sub.add_argument("--images", type=Path, required=True, metavar="DIR", help="a folder of images")
    choices(sub, "--labels", "a class")
    sub.add_argument("--json", action="store_true", help="print JSON, with the likeliest few")
    sub.add_argument("--top", type=int, default=5, help="how many those are (default: 5)")

    sub = command("segment")
    sub.add_argument("--images", type=Path, required=True, metavar="DIR", help="a folder of images")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    choices(sub, "--labels", "a class")

    sub = asking("answer", "--question", "a question")
    choices(sub, "--answers", "an answer")
    sub.add_argument("--top", type=int, default=5, help="how many JSON lists (default: 5)")

    asking("match", "--text", "a statement")

    sub = command("embed")
    collection(sub, required=False)
    sub.add_argument("--update", type=Path, metavar="INDEX", help="bring this index to the model")
    sub.add_argument(
        "--drop", type=Path, metavar="FILE", help="names to leave out of it, one a line"
    )
    sub.add_argument("--out", type=Path, required=True, metavar="FILE", help=".npz or .parquet")
    overwriting(sub)

    sub = command("search")
    query = sub.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", action="append", help="a text to look for; may be repeated")
    query.add_argument("--image", action="append", type=Path, metavar="FILE", help="or an image")
    query.add_argument(
        "--queries",
        type=Path,
        metavar="PATH",
        help="a file with a text a line, or a folder of images",
    )
    collection(sub, required=True).add_argument(
        "--index", type=Path, metavar="FILE.npz", help="from `comem embed`"
    )
    sub.add_argument("--top", type=int, default=10, help="how many to print (default: 10)")
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command("export")
    sub.add_argument("out", help="a new folder")
    sub.add_argument(
        "--format",
        choices=("transformers", "onnx"),
        default="transformers",
        help="onnx also holds the classifier and the task heads (default: transformers)",
    )
    sub.add_argument("--int8", action="store_true", help="quantise the ONNX towers, for a CPU")

    sub = command("sweep", on_a_run=False)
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

    sub = command("compare", on_a_run=False, has_settings=False)
    sub.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="runs, or folders of runs")
    sub.add_argument("--format", default="text", choices=FORMATS)
    sub.add_argument("--against", metavar="ROW", help="test against this row, not the best")
    sub.add_argument(
        "--show", action="append", default=[], metavar="KEY", help="a column for another figure"
    )
    sub.add_argument("--out", metavar="DIR", help="write the table in every format, and plots")
    overwriting(sub)

    sub = command("report", on_a_run=False, has_settings=False)
    sub.add_argument("workdir", help=_WORKDIR)
    sub.add_argument(
        "--examples",
        action="store_true",
        help="write a copy that shows some held-out pictures and texts",
    )

    overwriting(sub := command("memory", has_settings=False))
    view = sub.add_mutually_exclusive_group()
    view.add_argument("--concept", metavar="NAME", help="its tasks, neighbours and anchors")
    view.add_argument("--sample", type=int, metavar="N", help="N replayed subgraphs, in words")
    view.add_argument("--graphml", type=Path, metavar="FILE", help="export the graph")
    view.add_argument("--csv", type=Path, metavar="FILE", help="export the concepts")

    sub = command("audit")
    sub.add_argument("--trained", type=Path, metavar="DATA", help="default: each task's own")
    sub.add_argument("--unseen", type=Path, metavar="DATA", help="like data, never trained on")
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command("forget", on_a_run=False, has_settings=False)
    sub.add_argument("workdir", help=_WORKDIR)
    sub.add_argument(
        "--concept", action="append", default=[], metavar="WORD", help="may be repeated"
    )
    sub.add_argument("--task", action="append", default=[], metavar="NAME", help="or its number")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_with_overrides(parser := _parser(), arguments)
    if options.overrides and not options.has_settings:
        parser.error(f"{options.command} takes no --config.KEY settings")
    if options.command == "embed" and not (options.images or options.texts or options.update):
        parser.error("embed needs one of --images, --texts and --update")
    module = next((m for m, own in _MODULES.items() if options.command in own), "run_commands")
    return run_command(
        lambda: getattr(import_module(f"comem_jax.cli.{module}"), options.command)(options),
        options.overrides,
    )

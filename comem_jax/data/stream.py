"""A folder of tasks: one subfolder each, with `train`, optional `val` and `test` files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from comem_jax.data.jsonl import read_jsonl
from comem_jax.types import Example, Task, UserError

SPLITS = ("train", "val", "test")
READERS: dict[str, Callable[[Path], list[Example]]] = {".jsonl": read_jsonl}


def read_stream(root: str | Path, names: Sequence[str] = ()) -> list[Task]:
    """Reads the manifests of the subfolders `names` (default: all, sorted). No image is opened."""
    root = Path(root).expanduser()
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder. Give one with a subfolder per task.")
    if _split_file(root, "train") and not names:
        raise UserError(
            f"{root} is a single task. Set data.root={root.parent} and data.tasks={root.name}."
        )
    found = sorted(p.name for p in root.iterdir() if p.is_dir() and not p.name.startswith("."))
    if not found:
        raise UserError(f"data.root={root} has no subfolders. Put each task in one of its own.")
    if missing := [name for name in names if name not in found]:
        raise UserError(
            f"{root} has no task named {', '.join(missing)}. Choose from: {', '.join(found)}."
        )
    tasks = [read_task(root / name) for name in names or found]
    for task in tasks:
        if not task.train or not task.test:
            raise UserError(
                f"{root / task.name} has no {'test' if task.train else 'train'} examples. "
                "A task needs a train.jsonl and a test.jsonl; val.jsonl is optional."
            )
    return tasks


def read_task(path: Path, splits: Sequence[str] = SPLITS, lone_file: str = "test") -> Task:
    """Reads `splits` from a task's folder. A single file is read as the split `lone_file`."""
    path = path.expanduser().absolute()
    if path.is_dir():
        files = {split: _split_file(path, split) for split in SPLITS}
        if not any(files.values()):
            raise UserError(
                f"{path} has no train.jsonl, val.jsonl or test.jsonl. Add at least one."
            )
    elif not path.exists():
        raise UserError(f"{path} does not exist. Give a task's folder, or a .jsonl file.")
    elif path.suffix not in READERS:
        raise UserError(
            f"{path} is not a manifest. Give a file that ends in {' or '.join(READERS)}."
        )
    else:
        files = {lone_file: path}
    found = {s: READERS[file.suffix](file) for s, file in files.items() if file and s in splits}

    name = path.resolve().name if path.name in ("", "..") else path.name
    if path.is_file():  # "shoes/train.jsonl" is the task "shoes", and "shoes.jsonl" is too
        name = path.parent.name if path.stem in SPLITS else path.stem
    train, val, test = (found.get(split, []) for split in SPLITS)
    # A lone training file must not be taken for held-out data later.
    return Task(name, train, val, test, {} if path.is_file() and train else {"path": str(path)})


def _split_file(folder: Path, split: str) -> Path | None:
    paths = (folder / f"{split}{suffix}" for suffix in READERS)
    return next((path for path in paths if path.is_file()), None)

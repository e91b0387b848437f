"""A folder of tasks: one subfolder each, with `train`, optional `val` and `test` files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from comem_jax.data.jsonl import read_jsonl
from comem_jax.types import Example, Task, UserError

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
    return [read_task(root / name) for name in names or found]


def read_task(folder: Path) -> Task:
    """Reads one task's folder."""
    splits = {}
    for split in ("train", "val", "test"):
        path = _split_file(folder, split)
        splits[split] = READERS[path.suffix](path) if path else []
        if not splits[split] and split != "val":
            problem = f"{path} is empty" if path else f"{folder} has no {split}.jsonl"
            raise UserError(f"{problem}. A task needs train and test examples; val is optional.")
    return Task(folder.name, **splits)


def _split_file(folder: Path, split: str) -> Path | None:
    paths = (folder / f"{split}{suffix}" for suffix in READERS)
    return next((path for path in paths if path.is_file()), None)

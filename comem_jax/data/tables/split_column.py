"""Finds a table's split in a column of any name, by its values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.reading import NO_COLUMN, Reading, Records
from comem_jax.data.splits.making import SPLIT_WORDS
from comem_jax.data.tables.cells import is_filled, split_named
from comem_jax.data.tables.columns import plain_name

COLUMN_WORDS = {
    **SPLIT_WORDS,
    "trainval": "train",
    **dict.fromkeys(("holdout", "heldout", "hold-out", "held-out", "held_out"), "test"),
}
_MOST_COLUMNS = 200  # records may have ids as their keys
_FEW = 12  # distinct values; a column with more is not looked at again


@dataclass
class Watch:
    """Keeps the first few values of each spare column of a task, and of those one level down."""

    values: dict[str, set[str]]
    prefix: str = ""  # such as "meta.", for the columns inside another
    has_rows: bool = False
    met: set[str] = field(default_factory=set)
    open: list[tuple[str, set[str]]] = field(default_factory=list)  # those that may be the split
    inner: dict[str, "Watch"] = field(default_factory=dict)

    def meet(self, record: Mapping[str, Any], used: Collection[str] = ()) -> None:
        """Opens the columns that `record` is the first to have. Earlier records were blank."""
        for name in record:
            if name not in self.met and name not in used and len(self.met) < _MOST_COLUMNS:
                self.met.add(name)
                values = self.values.setdefault(f"{self.prefix}{name}", set())
                values.update([""] * self.has_rows)
                self.open.append((name, values))
        self.has_rows = True

    def see(self, record: Mapping[str, Any]) -> None:
        """Adds a record's values, and closes each column that cannot be the split."""
        for name, values in self.open:
            value = record.get(name)
            if type(value) is dict and not self.prefix and name not in self.inner:
                self.inner[name] = Watch(self.values, f"{name}.", bool(values))
            if type(value) is not str:
                if inner := self.inner.get(name):
                    inner.meet(inside := value if type(value) is dict else {})
                    inner.see(inside)
                value = "" if value is None or type(value) is float else type(value).__name__
            values.add(value)
            if value in ("int", "bool", "list") or len(values) > _FEW:
                self.open = [column for column in self.open if column[0] != name]


def names_a_split(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in COLUMN_WORDS


def watch_of(reading: Reading) -> Watch | None:
    """Returns the task's one `Watch`, or None once the split's column is settled."""
    if not reading.split_column and "watch" not in reading.shared:
        reading.shared["watch"] = Watch(reading.column_values)
    return reading.shared.get("watch")


def split_in(record: Mapping[str, Any], reading: Reading) -> str:
    """Returns the split in a record that describes an image outside a table, as COCO's do."""
    if watch := watch_of(reading):
        watch.meet(record)
        watch.see(record)
    if not reading.has_split_column:
        return ""
    return split_named(_split(record, _path_to(reading.split_column, record), reading))


def reading_by_split_column(reading: Reading, has_held_out: bool) -> Reading | None:
    """Starts a second reading if the first has shown that a spare column holds the split."""
    named, columns = reading.options.split_column, reading.column_values
    is_there = plain_name(named) in map(plain_name, columns)
    if columns and reading.has_split_column and named and not is_there:
        raise UserError(
            f"The data has no column {named!r}. Found: {', '.join(list(columns)[:20])}. "
            "Change data.split_column."
        )
    found = []
    for name, values in columns.items():
        words = {value.strip().lower() for value in values}
        splits, others = {COLUMN_WORDS.get(w, "") for w in words}, words - {*COLUMN_WORDS, ""}
        if others and len(splits - {""}) > 1:
            reading.note_unused_split(
                f"The column {name!r} has the names of splits, but also {min(others)[:40]!r}, so "
                "it is not taken for the split. To use it, write train, val or test in each row."
            )
        elif splits == {"val", "test"}:
            reading.note_unused_split(
                f"The column {name!r} would leave nothing to train on, so it is not taken for the "
                "split. data.split_column changes that."
            )
        elif not others and len(splits) > 1 and splits & {"val", "test"}:
            found.append(name)
    if found and has_held_out:
        reading.note(
            f"The column {found[0]!r} has the names of splits, but the files' own splits are "
            "used. data.split_column changes that."
        )
    if has_held_out or not found:
        return None
    if len(found) > 1:
        raise UserError(
            f"Both {found[0]!r} and {found[1]!r} have the names of splits. Choose the column with "
            f"data.split_column, or give it {NO_COLUMN}."
        )
    note = f"The splits are in the column {found[0]!r}; data.split_column changes that."
    return Reading(reading.options, [note], format=reading.format, inferred_column=found[0])


def with_split_column(records: Records, reading: Reading) -> Records:
    """Renames the chosen column of each record to "split"."""
    keys: tuple[str, ...] = ()
    kept, path = list[str](), list[str]()
    for place, record in records:
        if isinstance(record, Mapping):
            if tuple(record) != keys:
                keys, path = tuple(record), _path_to(reading.split_column, record)
                kept = [key for key in keys if plain_name(key) != "split"]
                for key in keys:
                    reading.column_values.setdefault(key, set())
            record = {key: record[key] for key in kept} | {"split": _split(record, path, reading)}
        yield place, record


def _path_to(column: str, record: Mapping[str, Any]) -> list[str]:
    """Returns the keys that lead to a column such as `meta.fold`, or none if `record` lacks it."""
    if chosen := [key for key in record if plain_name(key) == plain_name(column)]:
        return chosen[:1]
    outer, dot, inner = column.partition(".")
    return [outer, inner] if dot and outer in record else []


def _split(record: Mapping[str, Any], path: list[str], reading: Reading) -> Any:
    """Returns the value at `path`. In a column that the user did not name, a blank means train."""
    value = record[path[0]] if path else None
    if len(path) > 1:
        value = value.get(path[1]) if isinstance(value, Mapping) else None
        if value is not None:
            reading.column_values.setdefault(".".join(path), set())
    if reading.inferred_column and (type(value) is float or not is_filled(value)):
        return "train"
    return COLUMN_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value

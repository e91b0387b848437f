"""Finds a table's split in a column of any name, by its values."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.reading import LEGACY, Reading
from comem_jax.data.splits.making import SPLIT_WORDS
from comem_jax.data.tables.cells import is_filled, split_named
from comem_jax.data.tables.columns import plain_name

NO_COLUMN = "none"
COLUMN_WORDS = {
    **SPLIT_WORDS,
    "trainval": "train",
    **dict.fromkeys(("holdout", "heldout", "hold-out", "held-out", "held_out"), "test"),
}
_MOST_COLUMNS = 200  # records may have ids as their keys
_FEW = 12  # distinct values; a column with more is not looked at again

_Records = Iterable[tuple[str, Any]]


class Watch:
    """Keeps the first few values of each spare column of a task, and of those one level down."""

    def __init__(self, values: dict[str, set[str]]) -> None:
        self.open: list[tuple[str, set[str]]] = []
        self._values, self._has_rows = values, False
        self._inner: dict[str, Watch] = {}
        self._prefix, self._met = "", set[str]()

    @staticmethod
    def of(reading: Reading) -> "Watch | None":
        """None once the column is settled."""
        if reading.split_column or reading.options.split_column:
            return None
        if "watch" not in reading.shared:
            reading.shared["watch"] = Watch(reading.column_values)
        return reading.shared["watch"]

    def meet(self, record: Mapping[str, Any], used: Collection[str] = ()) -> None:
        """Opens the columns that `record` is the first to have. Earlier rows were blank there."""
        for name in record:
            if name not in self._met and name not in used and len(self._met) < _MOST_COLUMNS:
                self._met.add(name)
                values = self._values.setdefault(f"{self._prefix}{name}", set())
                values.update([""] * self._has_rows)
                self.open.append((name, values))
        self._has_rows = True

    def see(self, record: Mapping[str, Any]) -> None:
        for name, values in self.open:
            if type(value := record.get(name)) is not str:
                if not self._prefix and (type(value) is dict or name in self._inner):
                    self._see_inside(name, value if type(value) is dict else {}, bool(values))
                value = "" if value is None or type(value) is float else type(value).__name__
            if value not in values:
                values.add(value)
                if value in ("int", "bool", "list") or len(values) > _FEW:
                    self.open = [column for column in self.open if column[0] != name]

    def _see_inside(self, name: str, record: Mapping[str, Any], has_rows: bool) -> None:
        if not (inner := self._inner.get(name)):
            inner = self._inner[name] = Watch(self._values)
            inner._prefix, inner._has_rows = f"{name}.", has_rows
        if not record.keys() <= inner._met:
            inner.meet(record)
        inner._has_rows = True
        inner.see(record)


def with_split_column(records: _Records, reading: Reading) -> _Records:
    """`records`, with the chosen column, if there is one, called "split"."""
    column = reading.split_column or reading.options.split_column
    return (
        _renamed(records, column, reading) if column and not reading.options.is_legacy else records
    )


def split_in(facts: Mapping[str, Any], reading: Reading) -> str:
    """The split in a record that describes an image and is no table's row, as COCO has them."""
    if watch := Watch.of(reading):
        watch.meet(facts)
        watch.see(facts)
        return ""
    if (column := reading.split_column or reading.options.split_column) in (NO_COLUMN, LEGACY):
        return ""
    return split_named(_split(facts, _path_to(column, facts), reading))


def found_split_column(reading: Reading, has_held_out: bool) -> str:
    """The column to read the task again by, now that all of its values have been seen."""
    named, columns = reading.options.split_column, reading.column_values
    is_there = plain_name(named) in map(plain_name, columns)
    if columns and named not in ("", NO_COLUMN, LEGACY) and not is_there:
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
        return ""
    if len(found) > 1:
        raise UserError(
            f"Both {found[0]!r} and {found[1]!r} have the names of splits. Choose the column with "
            f"data.split_column, or give it {NO_COLUMN}."
        )
    return found[0] if found else ""


def _renamed(records: _Records, column: str, reading: Reading) -> Iterator[tuple[str, Any]]:
    keys: tuple[str, ...] = ()
    kept, path = list[str](), list[str]()
    for place, record in records:
        if isinstance(record, Mapping):
            if tuple(record) != keys:
                keys, path = tuple(record), _path_to(column, record)
                kept = [key for key in keys if plain_name(key) != "split"]
                for key in keys:
                    reading.column_values.setdefault(key, set())
            record = {key: record[key] for key in kept} | {"split": _split(record, path, reading)}
        yield place, record


def _path_to(column: str, record: Mapping[str, Any]) -> list[str]:
    """The keys that lead to a column such as `fold` or `meta.fold`; none if `record` lacks it."""
    if chosen := [key for key in record if plain_name(key) == plain_name(column)]:
        return chosen[:1]
    outer, dot, inner = column.partition(".")
    return [outer, inner] if dot and outer in record else []


def _split(record: Mapping[str, Any], path: list[str], reading: Reading) -> Any:
    """The value at `path`. A column that nobody chose takes no blank row away from training."""
    value = record[path[0]] if path else None
    if len(path) > 1:
        value = value.get(path[1]) if isinstance(value, Mapping) else None
        if value is not None:
            reading.column_values.setdefault(".".join(path), set())
    if reading.split_column and (type(value) is float or not is_filled(value)):
        return "train"
    return COLUMN_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value

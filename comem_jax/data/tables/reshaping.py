"""Makes a plain table of records whose columns are nested, in a chat, or known only by content.

Only records that have no plain reading come here, so a guess never overrules a column's name.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from comem_jax.data.reading import NoColumns, Reading, ReadOptions, Records
from comem_jax.data.tables import cells
from comem_jax.data.tables.columns import IMAGE_NAMES, Columns, find_columns, named, plain_name
from comem_jax.data.tables.split_column import names_a_split

SAMPLE = 200  # records that decide the shape

_Path = tuple[str, ...]
_OTHER_NAMES = {"prefix": "question", "suffix": "answer"}  # PaliGemma's
_PRODUCT_KEYS = ["(url)?handle", "slug", "productid", "sku"]


class Shape(NamedTuple):
    """How to make plain records."""

    paths: Mapping[str, _Path]  # the keys that lead to each column's values
    columns: Columns  # the preferred way to read the plain records
    notes: tuple[str, ...]


def find_shape(sample: Sequence[Any], options: ReadOptions) -> Shape:
    """Finds the shape of a table that starts with `sample`, or raises `NoColumns`."""
    records = [record for record in sample if isinstance(record, Mapping)]
    seen: dict[_Path, int] = {}  # how many of the values are images
    splits = set[_Path]()  # those one level down that may be the split
    for record in records:
        for plain in _without_chat(record, options):
            inner = ((k, v) for k, v in plain.items() if isinstance(v, Mapping))
            splits |= {(k, name) for k, v in inner for name in v if names_a_split(v[name])}
            for path, value in _leaves(plain):
                seen[path] = seen.get(path, 0) + cells.looks_like_image(value)
    paths = _short_names(list(seen), options)
    if not (options.image_column or named(list(paths), IMAGE_NAMES)) and any(seen.values()):
        fullest = max(seen, key=seen.__getitem__)
        paths = {name: path for name, path in paths.items() if path != fullest} | {"image": fullest}
    try:
        ways = find_columns(tuple(paths), options)
    except NoColumns:  # the message must list the names as a setting would give them
        image = options.image_column or ".".join(paths.get("image", ()))
        find_columns(tuple(map(".".join, seen)), replace(options, image_column=image))
        raise
    used = [name for way in ways for name in (way.image, *way.texts, *way.optional.values())]
    said = (ways[0].image, *ways[0].texts, ways[0].optional.get("split"))
    moved = {name: ".".join(paths[name]) for name in said if name and paths[name] != (name,)}
    notes = [f"{path!r} is read as the column {name!r}." for name, path in moved.items()]
    if chat := next(filter(None, (_chat_to_unfold(record, options) for record in records)), None):
        notes.append(
            f"The turns in {chat!r} are read as questions and answers. To read the replies as "
            f"captions, set data.caption_column={chat}."
        )
    kept = {n: path for n, path in paths.items() if n in used or len(path) == 1 or path in splits}
    return Shape(kept, ways[0], tuple(notes))


def reshaped(records: Records, shape: Shape, reading: Reading) -> Records:
    """Yields the plain records, each after the place of the record that it comes from."""
    for note in shape.notes:
        reading.note(note)
    key = next(iter(named(list(shape.paths), _PRODUCT_KEYS)), None)
    texts, first, product_id = shape.columns.texts, dict[str, Any](), ""
    known = {*shape.paths, *(path[0] for path in shape.paths.values())}
    for place, record in records:
        if not isinstance(record, Mapping):
            yield place, record
            continue
        for unfolded in _without_chat(record, reading.options):
            # A column such as the split may first appear after the sample.
            late = {k: v for k, v in unfolded.items() if k not in known and isinstance(v, str)}
            for plain in _spread(unfolded, shape.paths):
                # A shop gives a product's text once, and then a row for each picture or variant.
                if key and any(cells.is_filled(plain[name]) for name in texts):
                    first, product_id = plain, str(plain[key]).strip()
                elif key and cells.is_filled(plain[key]) and str(plain[key]).strip() == product_id:
                    if not cells.is_filled(plain[shape.columns.image]):
                        reading.drop("Rows that add no image or text to their product")
                        continue
                    reading.note(f"A row without a text takes that of its {key!r}.")
                    plain |= {name: first[name] for name in texts}
                yield place, plain | late


def _chat_to_unfold(record: Mapping[str, Any], options: ReadOptions) -> str | None:
    found = (name for name, value in record.items() if cells.is_chat(value))
    return None if options.caption_column else next(found, None)


def _without_chat(record: Mapping[str, Any], options: ReadOptions) -> list[Mapping[str, Any]]:
    """Makes a record of each exchange in a chat, unless the settings name the chat's column."""
    for chat in filter(cells.is_chat, record.values()):
        if (images := cells.images_of_chat(chat)) and not named(list(record), IMAGE_NAMES):
            record = {**record, "image": images}
    if not (name := _chat_to_unfold(record, options)):
        return [record]
    rest = {key: value for key, value in record.items() if key != name}
    pairs = list(cells.exchanges(record[name])) or [("", "")]
    return [{**rest, "question": question, "answer": answer} for question, answer in pairs]


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yields each value that is not a record, after the keys that lead to it. Lists add no key."""
    if path and (cells.is_chat(value) or cells.looks_like_image(value)):
        yield path, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _short_names(paths: Sequence[_Path], options: ReadOptions) -> dict[str, _Path]:
    """Names each column by its last key, unless another that lies no deeper has that key too."""
    settings = f"{options.image_column},{options.caption_column},{options.label_column}"
    wanted = set(map(plain_name, settings.split(",")))
    depths = defaultdict[str, Counter[int]](Counter)
    for path in paths:
        depths[plain_name(path[-1])][len(path)] += 1
    names = {}
    for path in paths:
        name, last = ".".join(path), plain_name(path[-1])
        is_first = len(path) == min(depths[last]) and depths[last][len(path)] == 1
        if is_first and plain_name(name) not in wanted:
            other = _OTHER_NAMES.get(last)
            name = other if other and other not in depths and last not in wanted else path[-1]
        names[name] = path
    return names


def _spread(value: Any, paths: Mapping[str, _Path]) -> list[dict[str, Any]]:
    """Makes plain records, one for each item of a list that holds several columns.

    So each of an image's questions keeps its own answers.
    """
    if len(paths) == 1:
        return [{name: _gathered(value, path) for name, path in paths.items()}]
    if isinstance(value, list):
        return [plain for item in value or [None] for plain in _spread(item, paths)]
    value, below = _record(value), defaultdict[str, dict[str, _Path]](dict)
    for name, path in paths.items():
        below[path[0] if path else ""][name] = path[1:]
    parts = (_spread(value.get(key), inner) for key, inner in below.items())
    return [{k: v for part in each for k, v in part.items()} for each in product(*parts)]


def _gathered(value: Any, path: _Path) -> Any:
    """Returns the value at `path`, or all of them if it leads through lists."""
    if not path:
        return value
    if not isinstance(value, list):
        return _gathered(_record(value).get(path[0]), path[1:])
    found = [inner for item in value if (inner := _gathered(item, path)) is not None]
    flat = [each for inner in found for each in (inner if isinstance(inner, list) else [inner])]
    return flat[0] if len(flat) == 1 else flat or None


def _record(value: Any) -> Mapping[str, Any]:
    """Returns `value` if it is a record, and not an annotation that was cancelled."""
    return value if isinstance(value, Mapping) and not value.get("was_cancelled") else {}

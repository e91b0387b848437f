"""Finds the image and the texts among a table's columns, and so which kind of task it holds."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from comem_jax.data.examples import CLASSIFICATION, Annotated, Text
from comem_jax.data.reading import BadRecord, NoColumns, ReadOptions
from comem_jax.data.tables.cells import brief, texts_in, triplets_in

# In order of preference, and without case, spaces or punctuation: "File Name" is "filename".
IMAGE_NAMES = """image filepath filename imagepath imagefile imagename image.*filename .+filename
    imgpath img path file filenames images photo picture jpg png imageid
    webp""".split()  # noqa: SIM905
CAPTION_NAMES = """caption captions text texts sentences sentence caption\\d+ text\\d+
    sentence\\d+ raw title description comment alttext alt prompt txt""".split()  # noqa: SIM905
CLASS_NAMES = """(label|class|category)(name|text) label class category labels classlabel cls
    species breed target finelabel (label|class)(id|index)""".split()  # noqa: SIM905
_NAMES = {
    "image": IMAGE_NAMES,
    "caption": CAPTION_NAMES,
    "question": ["question", "questiontext", "query"],
    "answer": ["answers", "answer", r"answer\d+", "multiplechoiceanswer"],
    "positive": ["positives?", "pos", "(positive|pos|true)(caption|text)", *CAPTION_NAMES],
    "negative": [r"negative(s|\d*)", "neg", "(negative|neg|false)(caption|text)", "foil"],
    "statement": ["statement", *CAPTION_NAMES],
    "label": ["label", "(is)?match", "istrue"],
    "class": CLASS_NAMES,
    "text": [*CAPTION_NAMES, "statement", "question"],
}
# The roles that a table must fill, its text first, and the kind of task that it then is.
_SHAPES = {
    ("caption",): "retrieval",
    ("question", "answer"): "vqa",
    ("positive", "negative"): "matching",
    ("statement", "label"): "matching",
}
_SETTINGS = {
    "image": "image_column",
    **dict.fromkeys(("caption", "question", "positive", "statement", "text"), "caption_column"),
    **dict.fromkeys(("answer", "label", "class", "target"), "label_column"),
}
_SHOWN = 100  # names in a message
_OPTIONAL = {
    "split": ("split",),
    "triplets": ("triplets",),
    "question_type": ("questiontype", "type"),
    "answer_type": ("answertype",),
}


class Columns(NamedTuple):
    """One way to read a table."""

    kind: str
    image: str
    roles: Mapping[str, tuple[str, ...]]  # the columns of its texts and targets
    optional: Mapping[str, str]  # the columns that it has of those in `_OPTIONAL`
    notes: tuple[str, ...]

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(name for names in self.roles.values() for name in names)


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: ReadOptions) -> tuple[Columns, ...]:
    """Lists each way to read a table, the preferred first. It raises if there is none."""
    [image, *_], image_note = _choose(names, "image", options)
    optional = {role: found[0] for role in _OPTIONAL if (found := named(names, _OPTIONAL[role]))}
    ways: list[Columns] = []
    faults: list[tuple[bool, int, BadRecord]] = []
    for shape in _shapes(names, options):
        try:
            chosen, notes = zip(*(_choose(names, role, options) for role in shape), strict=True)
        except BadRecord as error:
            if not (ways or isinstance(error, NoColumns)):
                raise
            meant = any(_is_named_for(names, role) for role in {*shape} - {"label", "target"})
            faults.append((not meant, len(faults), error))
            continue
        roles, notes = dict(zip(shape, chosen, strict=True)), (image_note, *notes)
        kind = _SHAPES.get(shape, options.kind)
        ways.append(Columns(kind, image, roles, optional, tuple(filter(None, notes))))
    if not ways:
        raise min(faults)[2]  # what it lacks for the kind that it seems meant to be
    return tuple(sorted(ways, key=lambda columns: columns.kind != options.kind))


def described_captions(record: Mapping[str, Any], options: ReadOptions) -> Sequence[Text]:
    """Reads the captions in a record that lies beside its image, and so need not name it."""
    captions, _ = _choose(names := tuple(record), "caption", options)
    return captions_in(record, captions, next(iter(named(names, ["triplets"])), ""))


def captions_in(record: Mapping[str, Any], columns: Sequence[str], triplets: str) -> Sequence[Text]:
    captions = [text for column in columns for text in texts_in(record[column])]
    supplied = triplets_in(record[triplets]) if triplets else ()
    return [Annotated(text, triplets=supplied) for text in captions] if supplied else captions


def named(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Lists the `names` that match one of `patterns`, in the order of the patterns."""
    return [name for p in patterns for name in names if re.fullmatch(p, plain_name(name))]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _shapes(names: Sequence[str], options: ReadOptions) -> Sequence[tuple[str, ...]]:
    """Lists the sets of roles that the settings allow, the likeliest first."""
    if options.has_other_kind:
        return [("text", "target")]
    classes = [("class",)] if options.kind == CLASSIFICATION else []
    asks = _is_named_for(names, "question") or _is_named_for([options.label_column], "answer")
    if not options.label_column:  # a question's `category` is not its image's
        return list(_SHAPES) if asks else [*classes, *_SHAPES]
    return [*classes, *[("question", "answer"), ("statement", "label")][:: 1 if asks else -1]]


def _is_named_for(names: Sequence[str], role: str) -> bool:
    """Whether a column has one of the role's own names, which a caption would not have."""
    return bool(named(names, [name for name in _NAMES[role] if name not in CAPTION_NAMES]))


def _choose(names: Sequence[str], role: str, options: ReadOptions) -> tuple[tuple[str, ...], str]:
    """Finds the columns for `role`, with a note if there were others that it could have been."""
    setting = _SETTINGS.get(role)
    wanted = getattr(options, setting) if setting else ""
    listed = [wanted] if wanted in names else filter(None, wanted.split(","))
    given = "|".join(re.escape(plain_name(name)) for name in listed)
    usual = [re.escape(plain_name(options.kind)), "label"] if role == "target" else _NAMES[role]
    patterns = [given] if wanted else usual
    matches = [named(names, [pattern]) for pattern in patterns]
    if not (found := list(filter(None, matches))):
        shown = ", ".join(map(brief, names[:_SHOWN])) or "none"
        shown += f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
        missing = f"no column {wanted!r}" if wanted else f"no {role} column"
        fix = f"Name the one with data.{setting}." if setting else f"Call it {role!r}."
        if role == "caption" and not wanted:
            fix += " For classes, statements or questions, set data.label_column and data.kind."
        if role == "answer" and "question_id" in names:
            fix += " For VQA v2 or TDIUC, give the annotations file, or the folder that has both."
        raise NoColumns(f"{missing}. Found: {shown}. {fix}")
    chosen = found[0]
    if len({plain_name(name) for name in chosen}) < len(chosen):
        raise BadRecord(f"{' and '.join(map(repr, chosen))} are one name. Rename or remove one.")
    chosen = chosen[:1] if role in ("image", "label", "class", "target") else chosen
    others = dict.fromkeys(name for match in found for name in match if name not in chosen)
    plural = "classes" if role == "class" else f"{role}s"
    note = f"The {plural} are in {', '.join(map(repr, chosen))}, not {', '.join(map(repr, others))}"
    note += f"; data.{setting} changes that." if setting else "."
    return tuple(chosen), note if others else ""

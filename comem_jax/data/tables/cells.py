"""Reads the value of one cell as texts, images, triplets, a target or a chat, as LLaVA has it."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from comem_jax.data.examples import Annotated, Answers, ImageSource, Scoring, Triplets, with_foil
from comem_jax.data.files.text_files import parse_json
from comem_jax.data.images import SUFFIX_PATTERN
from comem_jax.data.reading import BadRecord, Reading
from comem_jax.data.splits.making import SPLIT_WORDS

TEXT_KEYS = ("raw", "caption", "text")  # of a text that comes with facts about it
_IMAGE_KEYS = ("path", "file_name", "filename", "url", "src")
_IMAGE_END = re.compile(rf"({SUFFIX_PATTERN})([?#&]\S*)?$", re.IGNORECASE)
BETWEEN_IMAGES = re.compile(r"[,;|\n]")
_TRUTHS = dict.fromkeys(("1", "1.0", "true", "yes"), True)
_TRUTHS |= dict.fromkeys(("0", "0.0", "false", "no"), False)

_ASKS = ("human", "user")
_REPLIES = ("gpt", "assistant", "model")
_PLACEHOLDER = re.compile(r"\s*<image>\s*")


def texts_in(value: Any, what: str = "a caption") -> list[str]:
    """Reads a text or a list of them, less the blank ones. "NA" and "null" are texts."""
    if type(value) is str and value.isascii():  # as most are
        return [text] if (text := value.strip()) else []
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):  # a sentence with its tokens, or a turn of a chat
            if key := next((key for key in TEXT_KEYS if key in item), None):
                texts += texts_in(item[key], what)
                continue
            item = _reply_in(item) if _is_turn(item) else item
        if item is None or item != item:  # pandas writes NaN for a missing value
            continue
        if type(item) not in (str, int, float):
            raise BadRecord(f"{what} must be text, or a list of texts, not {brief(item)}.")
        if text := str(item).strip():
            texts.append(_whole(text))
    return texts


def is_filled(value: Any) -> bool:
    return value is not None and value == value and bool(str(value).strip())


def is_target(value: Any) -> bool:
    """Whether a value can be the target of a kind of task that the readers do not know."""
    return isinstance(value, str | int | float) and is_filled(value)


def scoring_for(answers: Sequence[str]) -> Scoring:
    """Chooses how a user's own question is scored. VQA v2 has ten answers for each."""
    return "vqa" if len(answers) == 10 else "normalised"


def truth_in(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


def split_named(value: Any) -> str:
    if not (word := "" if value is None else str(value).strip().lower()):
        return ""
    if word not in SPLIT_WORDS:
        raise BadRecord(f"{brief(value)} is not a split. Write train, val or test.")
    return SPLIT_WORDS[word]


def paired(true: list[str], false: list[str], reading: Reading) -> tuple[Annotated, ...] | None:
    """Pairs true texts with foils. It is empty if either is missing, and None if all dropped."""
    if not (true and false and all(true + false)):
        return ()
    true = true * len(false) if len(true) == 1 else true
    if len(true) != len(false):
        raise BadRecord(f"has {len(true)} true texts and {len(false)} false. Give as many of each.")
    pairs = [(pos, neg) for pos, neg in zip(true, false, strict=True) if pos != neg]
    reading.drop("Pairs dropped because their two texts are the same", len(true) - len(pairs))
    return tuple(statement for pair in pairs for statement in with_foil(*pair)) or None


def question_in(
    text: Any,
    answers: Any,
    question_type: Any = None,
    answer_type: Any = None,
    scoring: Scoring = "normalised",
) -> tuple[Annotated, ...]:
    """Makes a row's texts of one question, or none if it is blank or has no answer."""
    texts, given = texts_in(text, "a question"), answers_in(answers)
    if len(texts) > 1:
        raise BadRecord(f"has {len(texts)} questions. Give each its own row, with its answers.")
    if not (texts and given):
        return ()
    kind, answer_kind = (" ".join(texts_in(v, "a type")) for v in (question_type, answer_type))
    if scoring == "tdiuc" and not answer_kind:
        otherwise = "number" if kind == "counting" and given[0] != "doesnotapply" else "other"
        answer_kind = "yes/no" if given[0] in ("yes", "no") else otherwise
    return (Annotated(texts[0], Answers(given, kind, answer_kind, scoring)),)


def answers_in(value: Any) -> tuple[str, ...]:
    """Reads an answer or a list of them, each bare or as VQA's `{"answer": ...}`."""

    def spelled(item: Any) -> Any:
        item = item.get("answer", item) if isinstance(item, dict) else item
        if isinstance(item, bool):
            return "yes" if item else "no"
        # pandas turns a column of counts that has a gap into floats.
        return int(item) if isinstance(item, float) and item.is_integer() else item

    items = value if isinstance(value, list | tuple) else [value]
    return tuple(map(sys.intern, texts_in(list(map(spelled, items)), "an answer")))


def classes_in(value: Any) -> list[str]:
    """Reads a class's name or number, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    spelled = (str(item).lower() if isinstance(item, bool) else item for item in items)
    whole = [int(v) if isinstance(v, float) and v.is_integer() else v for v in spelled]
    return texts_in(whole, "a class")


def looks_like_image(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_IMAGE_END.search(value.strip()[-2000:]))
    return hasattr(value, "read_bytes")


def images_in(value: Any) -> list[str | ImageSource | None]:
    """Reads an image, a list of them, or a gallery as shops write it: `a.jpg, b.jpg`."""
    if type(value) is str and BETWEEN_IMAGES.search(value):
        gallery = [name for name in BETWEEN_IMAGES.split(value) if name.strip()]
        value = gallery if all(map(looks_like_image, gallery)) else value
    return list(map(image_in, value)) if value and isinstance(value, list) else [image_in(value)]


def image_in(value: Any) -> str | ImageSource | None:
    if isinstance(value, dict):  # as Hugging Face datasets and web APIs write an image
        value = next((value[key] for key in _IMAGE_KEYS if key in value), value)
    if type(value) in (str, int):
        return _whole(str(value).strip()) or None
    if value is None or value != value or value == []:
        return None
    if not hasattr(value, "read_bytes"):
        raise BadRecord(f"an image must be a path, not {brief(value)}. See data.image_column.")
    return value


def triplets_in(value: Any) -> Triplets:
    try:
        if isinstance(value, str):
            value = parse_json(value) if value.strip() else None
        if value is None or value != value:
            return ()
        parts = [[t["head"], t["relation"], t["tail"]] if type(t) is dict else t for t in value]
        if all(type(part) is list and all(word.strip() for word in part) for part in parts):
            return tuple((_whole(a), _whole(b), _whole(c)) for a, b, c in parts)
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    example = '[["red", "colour", "car"], ["man", "riding", "horse"]]'
    raise BadRecord(f"triplets must look like {example}, not {brief(value)}.")


def _whole(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):  # JSON allows it; nothing else
        raise BadRecord(f"{brief(text)} has half of a surrogate pair. Remove it.")
    return text


def brief(value: Any) -> str:
    return text if len(text := repr(value)) <= 60 else f"{text[:57]}..."


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _speaker(value) in (*_ASKS, *_REPLIES, "system")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _reply_in(turn: dict[str, Any]) -> str:
    """Returns what the model says in this turn, or "" if another speaks."""
    return _said(turn) if _speaker(turn) in _REPLIES else ""


def exchanges(chat: list[Any]) -> Iterator[tuple[str, str]]:
    """Yields each question with the reply that follows it, which is empty if none does."""
    following: list[Any] = [*chat[1:], {}]
    for turn, after in zip(chat, following, strict=True):
        if _speaker(turn) in _ASKS:
            yield _said(turn), _reply_in(after)


def images_of_chat(chat: list[Any]) -> list[Any]:
    """Lists the images that are among the parts of a chat's turns."""
    parts = (part for turn in chat for part in _parts(turn))
    found = (part.get(key) for part in parts for key in ("image", "image_url", "path", "url"))
    return [image for image in found if image]


def _speaker(turn: dict[str, Any]) -> str:
    return str(turn.get("from") or turn.get("role")).lower()


def _parts(turn: dict[str, Any]) -> list[dict[str, Any]]:
    content = turn.get("value", turn.get("content", turn.get("text")))
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"text": part} for part in parts]


def _said(turn: dict[str, Any]) -> str:
    texts = (str(part["text"]) for part in _parts(turn) if part.get("text") is not None)
    return _PLACEHOLDER.sub(" ", " ".join(texts)).strip()

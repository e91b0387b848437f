"""Reads conversations about an image, as LLaVA and chat APIs write them."""

import re
from collections.abc import Iterator
from typing import Any

_ASKS = ("human", "user")
_REPLIES = ("gpt", "assistant", "model")
_PLACEHOLDER = re.compile(r"\s*<image>\s*")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _speaker(value) in (*_ASKS, *_REPLIES, "system")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def reply_in(turn: dict[str, Any]) -> str:
    """Returns what the model says in this turn, or "" if another speaks."""
    return _said(turn) if _speaker(turn) in _REPLIES else ""


def exchanges(chat: list[Any]) -> Iterator[tuple[str, str]]:
    """Yields each question with the reply that follows it, which is empty if none does."""
    following: list[Any] = [*chat[1:], {}]
    for turn, after in zip(chat, following, strict=True):
        if _speaker(turn) in _ASKS:
            yield _said(turn), reply_in(after)


def images_in(chat: list[Any]) -> list[Any]:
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

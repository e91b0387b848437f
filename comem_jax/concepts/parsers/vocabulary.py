"""The words and relations that a parser may use: the built-in ones, or a user's own."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from comem_jax.common.errors import UserError
from comem_jax.concepts.parsers.words import fold
from comem_jax.concepts.schema import RELATIONS, Relation


@dataclass(frozen=True)
class Vocabulary:
    """The words and relations that a parser may use. An empty list of words allows any."""

    relations: tuple[Relation, ...] = RELATIONS
    entities: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)  # each one's relation to its entity
    phrases: Mapping[str, str] = field(default_factory=dict)  # the relation that each one names
    dynamic: bool = False  # whether a relation outside the schema is kept, under its own words

    @classmethod
    def from_toml(cls, text: str, origin: str, dynamic: bool = False) -> Self:
        """Reads the format in docs/concepts.md. `origin` names the file in errors."""
        try:
            content = tomllib.loads(text)
            if unknown := sorted(content.keys() - {"entities", "attributes", "relations"}):
                raise ValueError(
                    f"it has {unknown[0]!r}, but takes entities, attributes, relations"
                )
            if not any(content.values()):
                raise ValueError("it lists no words")
            entities = _words(content.get("entities", []), "entities")
            attributes = _groups(content, "attributes", with_names=False)
            phrases = _groups(content, "relations", with_names=True)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: {error}. See docs/concepts.md for an example.") from error

        relations = _relations("attribute", attributes) + _relations("entity", phrases)
        if len({relation.name for relation in relations}) < len(relations):
            raise UserError(
                f"{origin}: an attribute group and a relation share a name. Rename one."
            )
        return cls(tuple(relations), frozenset(entities), attributes, phrases, dynamic)

    def between(self, words: str, usual: str) -> str:
        """Returns the schema's name for what `words` say of two entities, or "" if it has none.

        `words` are such as "sitting on", and `usual` is the built-in schema's name for them.
        """
        parts = words.split()
        for phrase in (words, " ".join(parts[1:]), " ".join(parts[:1]), usual):
            if phrase in self.phrases:
                return self.phrases[phrase]
        if self.dynamic:
            return words
        return "" if self.phrases else usual

    def attribute_relation(self, attribute: str, usual: str) -> str:
        """Returns the relation of `attribute` to its entity, or "" if the word is not allowed."""
        return self.attributes.get(attribute, "") if self.attributes else usual


def plain(text: str) -> str:
    return " ".join(fold(text).split())


def _relations(kind: Any, own: Mapping[str, str]) -> list[Relation]:
    usual = {relation.name: relation for relation in RELATIONS if relation.head_kind == kind}
    if not own:
        return list(usual.values())
    return [usual.get(name) or Relation.named(name, kind) for name in dict.fromkeys(own.values())]


def _groups(content: Mapping[str, Any], table: str, with_names: bool) -> dict[str, str]:
    if not isinstance(groups := content.get(table, {}), dict):
        raise ValueError(f"{table} must be a table, [{table}], with a list for each name")
    names: dict[str, str] = {}
    for key, listed in groups.items():
        [name] = _words([key], table)
        for word in [name] * with_names + _words(listed, f"{table}.{key}"):
            if names.setdefault(word, name) != name:
                raise ValueError(f"{word!r} is under both {names[word]!r} and {name!r}")
    return names


def _words(listed: Any, key: str) -> list[str]:
    if not isinstance(listed, list) or not all(type(w) is str and plain(w) for w in listed):
        raise ValueError(f"{key} must be a list of words in quotes")
    return [plain(word) for word in listed]

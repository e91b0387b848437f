"""Parses captions by a user's own word lists. It knows no grammar, so any language will do."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from comem_jax.common.records import Concept, Parse, Triplet
from comem_jax.concepts.parsers import lexicon
from comem_jax.concepts.parsers.vocabulary import Vocabulary, plain
from comem_jax.concepts.parsers.words import singular

# Scripts that join words or their endings (Thai, kana, Han, Hangul) are matched by character.
_JOINED = "\u0e00-\u0eff\u1100-\u11ff\u3040-\u30ff\u3400-\u9fff"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs `\w` does not match
_STOPS = ".;!?\u3002"
_UNIT = re.compile(rf"[{_JOINED}]|\d+[.,]\d+|(?:[^\W{_JOINED}]|[{_INDIC}])+|[{_STOPS},]")


class _Term(NamedTuple):
    kind: str  # "entity", "attribute", "relation", "comma" or "stop"
    name: str
    relation: str = ""


class WordListParser:
    """Takes the longest listed term at each place in a caption.

    An attribute describes the next entity, or the one before if a relation, a comma or the
    sentence's end comes first. A relation joins the entities on either side of it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        phrases = vocabulary.phrases or {**lexicon.PREPOSITIONS, **lexicon.INTERACTIONS}
        attributes = vocabulary.attributes or lexicon.ADJECTIVES
        terms = {
            **{text: _Term("relation", text, name) for text, name in phrases.items() if name},
            **{text: _Term("attribute", text, name) for text, name in attributes.items()},
            **{text: _Term("entity", text) for text in sorted(vocabulary.entities)},
            **{text: _Term("stop", text) for text in _STOPS},
            ",": _Term("comma", ","),
        }
        self._terms = {_units(text): term for text, term in terms.items()}
        self._longest = max(map(len, self._terms))

    def parse(self, captions: Sequence[str]) -> list[Parse]:
        return [_join_terms(self._find(_units(plain(caption)))) for caption in captions]

    def _find(self, units: tuple[str, ...]) -> list[_Term]:
        found, start = [], 0
        while start < len(units):
            ends = range(min(start + self._longest, len(units)), start, -1)
            end = next((end for end in ends if units[start:end] in self._terms), None)
            if end:
                found.append(self._terms[units[start:end]])
            start = end or start + 1
        return found


def _units(text: str) -> tuple[str, ...]:
    return tuple(singular(unit) for unit in _UNIT.findall(text) if unit not in ("a", "an", "the"))


def _join_terms(terms: list[_Term]) -> Parse:
    concepts, triplets = [], []
    waiting: list[_Term] = []
    latest, relation, previous = None, "", ""
    for term in [*terms, _Term("stop", "")]:
        if term.kind == "attribute":
            concepts.append(Concept(term.name, "attribute"))
            waiting.append(term)
            continue
        follows_entity, previous = previous == "entity", term.kind
        if term.kind == "comma" and not (waiting and follows_entity):
            continue  # as in "a small, round nodule"
        if term.kind == "entity":
            concepts.append(entity := Concept(term.name, "entity"))
            if latest and relation and latest != entity:
                triplets.append(Triplet(latest, relation, entity))
            latest = entity
        if latest:
            triplets += [Triplet(Concept(a.name, "attribute"), a.relation, latest) for a in waiting]
        waiting, relation = [], term.relation
        if term.kind == "stop":
            latest = None
    return Parse(tuple(dict.fromkeys(concepts)), tuple(dict.fromkeys(triplets)))

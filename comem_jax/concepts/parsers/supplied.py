"""Takes the triplets that a manifest gives, and leaves the other captions to another parser."""

import logging
from collections.abc import Sequence

from comem_jax.common.records import Concept, Parse, Triplet
from comem_jax.concepts.parsers import lexicon
from comem_jax.concepts.parsers.rules import Parser
from comem_jax.concepts.parsers.vocabulary import Vocabulary, plain
from comem_jax.concepts.parsers.words import ing_form, singular
from comem_jax.data.examples import Triplets

logger = logging.getLogger(__name__)

_UNSAID = ("a", "an", "the", "is", "are")


class SuppliedTriplets:
    def __init__(self, others: Parser, vocabulary: Vocabulary) -> None:
        self.others, self.vocabulary = others, vocabulary
        self._kinds = {relation.name: relation.head_kind for relation in vocabulary.relations}
        self._attributes = vocabulary.attributes or lexicon.ADJECTIVES

    def parse(self, texts: Sequence[str], supplied: Sequence[Triplets | None] = ()) -> list[Parse]:
        """Reads each text's `supplied` triplets, and parses the texts that have none."""
        supplied = supplied or [None] * len(texts)
        others = [text for text, given in zip(texts, supplied, strict=True) if not given]
        parsed, unknown = iter(self.others.parse(others)), set[str]()
        parses = [self._read(given, unknown) if given else next(parsed) for given in supplied]
        if unknown:
            logger.warning(
                "The schema has no relation for %s, so those triplets give concepts but no edge. "
                "List them in concepts.vocabulary, or set concepts.dynamic_schema=true.",
                ", ".join(map(repr, sorted(unknown)[:10])),
            )
        return parses

    def _read(self, given: Triplets, unknown: set[str]) -> Parse:
        concepts, triplets = [], []
        for first, words, last in (map(plain, triplet) for triplet in given):
            relation = self._relation(words)
            kind = self._kinds.get(relation, "entity")
            if kind == "attribute" and last in self._attributes and first not in self._attributes:
                first, last = last, first  # (car, colour, red)
            head = Concept(first, kind) if kind == "attribute" else _entity(first)
            tail = _entity(last)
            concepts += [head, tail]
            if not relation:
                unknown.add(words)
            elif head != tail:
                triplets.append(Triplet(head, relation, tail))
        return Parse(tuple(dict.fromkeys(concepts)), tuple(dict.fromkeys(triplets)))

    def _relation(self, words: str) -> str:
        parts = [lexicon.SPELLINGS.get(w, w) for w in words.split() if w not in _UNSAID]
        for name in (words, phrase := " ".join(parts)):
            if name in self._kinds:
                return name
        verb, _, rest = phrase.partition(" ")
        usual = (
            lexicon.PREPOSITIONS.get(phrase)
            or lexicon.INTERACTIONS.get(phrase)
            or lexicon.INTERACTIONS.get(f"{ing_form(singular(verb))} {rest}".strip())
            or (lexicon.PREPOSITIONS.get(rest, "") if verb.endswith(("ing", "ed", "s")) else "")
        )
        return self.vocabulary.between(words, usual)


def _entity(text: str) -> Concept:
    """In the form that the parsers give: "the horses" is "horse"."""
    *first, last = [word for word in text.split() if word not in _UNSAID] or [text]
    return Concept(" ".join([*first, singular(last)]), "entity")

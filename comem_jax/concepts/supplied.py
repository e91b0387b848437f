"""Takes the triplets that a manifest gives, and leaves the other captions to another parser."""

import logging
from collections.abc import Sequence

from comem_jax.concepts import lexicon
from comem_jax.concepts.parser import Parser
from comem_jax.concepts.vocabulary import Vocabulary, plain
from comem_jax.concepts.words import ing_form, singular
from comem_jax.types import AnnotatedCaption, Concept, Parse, Triplet

logger = logging.getLogger(__name__)


class SuppliedTriplets:
    def __init__(self, others: Parser, vocabulary: Vocabulary) -> None:
        self.others, self.vocabulary = others, vocabulary
        self._kinds = {relation.name: relation.head_kind for relation in vocabulary.relations}

    def parse(self, captions: Sequence[str]) -> list[Parse]:
        parsed = iter(self.others.parse([c for c in captions if type(c) is not AnnotatedCaption]))
        unknown: set[str] = set()
        parses = [
            self._read(caption, unknown) if isinstance(caption, AnnotatedCaption) else next(parsed)
            for caption in captions
        ]
        if unknown:
            logger.warning(
                "The schema has no relation for %s, so those triplets give concepts but no edge. "
                "List them in concepts.vocabulary, or set concepts.dynamic_schema=true.",
                ", ".join(map(repr, sorted(unknown)[:10])),
            )
        return parses

    def _read(self, caption: AnnotatedCaption, unknown: set[str]) -> Parse:
        concepts, triplets = [], []
        for first, words, last in (map(plain, triplet) for triplet in caption.triplets):
            relation = self._relation(words)
            head, tail = (
                Concept(first, self._kinds.get(relation, "entity")),
                Concept(last, "entity"),
            )
            concepts += [head, tail]
            if not relation:
                unknown.add(words)
            elif head != tail:
                triplets.append(Triplet(head, relation, tail))
        return Parse(tuple(dict.fromkeys(concepts)), tuple(dict.fromkeys(triplets)))

    def _relation(self, words: str) -> str:
        parts = [lexicon.SPELLINGS.get(w, w) for w in words.split() if w not in lexicon.DETERMINERS]
        for name in (words, phrase := " ".join(parts)):
            if name in self._kinds:
                return name
        verb, _, rest = phrase.partition(" ")
        usual = (
            lexicon.PREPOSITIONS.get(phrase)
            or lexicon.INTERACTIONS.get(phrase)
            or lexicon.INTERACTIONS.get(f"{ing_form(singular(verb))} {rest}".strip())
            or lexicon.PREPOSITIONS.get(rest, "")
        )
        return self.vocabulary.between(words, usual)

"""Puts together the parser that a config asks for, and keeps the schema from task to task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from comem_jax.common.errors import UserError
from comem_jax.common.records import ArrayStore, Parse
from comem_jax.common.snapshots import Snapshot
from comem_jax.concepts.parsers.prompted import LanguageModel, PromptedParser, require_pytorch
from comem_jax.concepts.parsers.rules import Parser, RuleParser
from comem_jax.concepts.parsers.supplied import SuppliedTriplets
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.concepts.parsers.word_lists import WordListParser
from comem_jax.concepts.schema import Relation
from comem_jax.data.examples import Triplets

LITTLE = 0.2  # the share of captions with a triplet, below which the user is told


@dataclass(frozen=True)
class ConceptSettings:
    """`presets/retrieval.py` explains each."""

    parser: str
    model: str
    vocabulary: str
    dynamic_schema: bool
    max_relations: int


class Extractor:
    """A `Parser` whose triplets all have a relation that is in `relations`.

    Args:
        min_images: a dynamic schema takes in a relation once this many images have it.

    Attributes:
        relations: the schema so far. The memory refers to them by position, so it only grows.
    """

    def __init__(self, settings: ConceptSettings, cache: ArrayStore, min_images: int) -> None:
        self.settings, self.cache, self.min_images = settings, cache, min_images
        self.relations: list[Relation] = []
        self._vocabulary_text: str | None = None

    def parse(
        self,
        texts: Sequence[str],
        images: Sequence[int] = (),
        supplied: Sequence[Triplets | None] = (),
    ) -> list[Parse]:
        """Finds the concepts and triplets of each text.

        Args:
            images: the number of each text's image. By default, each text has its own.
            supplied: for each text, the triplets that the data gives, or None to parse the text.
        """
        vocabulary = self._vocabulary()
        self.relations = self._grown(vocabulary.relations)
        parses = SuppliedTriplets(self._parser(vocabulary), vocabulary).parse(texts, supplied)
        if vocabulary.dynamic:
            owned = zip(images or range(len(parses)), parses, strict=True)
            seen = dict.fromkeys((image, t.relation) for image, p in owned for t in p.triplets)
            counts = Counter(relation for _, relation in seen)
            for name, count in counts.most_common():
                is_new = count >= self.min_images and name not in self._kinds
                if is_new and len(self.relations) < self.settings.max_relations:
                    self.relations.append(Relation.named(name, "entity"))
        kinds = self._kinds
        return [
            Parse(concepts, tuple(t for t in triplets if kinds.get(t.relation) == t.head.kind))
            for concepts, triplets in parses
        ]

    def check(self) -> None:
        """Finds a mistake in the settings now, not after a task's images have been encoded."""
        self._grown(self._vocabulary().relations)
        if self.settings.parser == "prompted":
            require_pytorch()

    def _vocabulary(self) -> Vocabulary:
        """The user's file as it is now, or as it last was if it has gone."""
        path, dynamic = self.settings.vocabulary, self.settings.dynamic_schema
        if not path:
            return Vocabulary(dynamic=dynamic)
        try:
            self._vocabulary_text = Path(path).read_text("utf-8-sig")
        except UnicodeError as error:
            raise UserError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
        except OSError as error:
            if self._vocabulary_text is None:
                raise UserError(
                    f"Cannot read concepts.vocabulary={path} ({error.strerror}). Check the path."
                ) from error
        return Vocabulary.from_toml(self._vocabulary_text, path, dynamic)

    def snapshot(self) -> Snapshot:
        relations = [list(relation) for relation in self.relations]
        return Snapshot({}, {"relations": relations, "vocabulary": self._vocabulary_text})

    def restore(self, snapshot: Snapshot) -> None:
        self.relations = [Relation(*relation) for relation in snapshot.facts["relations"]]
        self._vocabulary_text = snapshot.facts["vocabulary"]

    @property
    def _kinds(self) -> dict[str, str]:
        return {relation.name: relation.head_kind for relation in self.relations}

    def _parser(self, vocabulary: Vocabulary) -> Parser:
        parser = WordListParser(vocabulary) if vocabulary.entities else RuleParser(vocabulary)
        if self.settings.parser == "rules":
            return parser
        return PromptedParser(parser, vocabulary, LanguageModel(self.settings.model, self.cache))

    def _grown(self, relations: Sequence[Relation]) -> list[Relation]:
        grown = [*self.relations, *(r for r in relations if r.name not in self._kinds)]
        if len(grown) > self.settings.max_relations:
            raise UserError(
                f"The schema would have {len(grown)} relations, and concepts.max_relations is "
                f"{self.settings.max_relations}. List fewer, or raise that in a new run."
            )
        return grown


def triplet_share(parses: Sequence[Parse]) -> float:
    return sum(bool(parse.triplets) for parse in parses) / max(len(parses), 1)


def parser_warning(share: float) -> str:
    """What to tell the user if only that share of a task's captions gives a triplet."""
    if share >= LITTLE:
        return ""
    return (
        f"Only {share:.0%} of the captions give a triplet. The task is still learned and, through "
        "unnamed anchors, remembered. For a fuller graph, as in a language other than English, "
        "list its words in concepts.vocabulary or supply triplets."
    )

"""Turns captions into concepts and typed edges (Eq. 1), with rules and no trained model.

Words are tagged, grouped into noun phrases, and linked by the verbs and prepositions between them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple, Protocol

from comem_jax.common.records import Concept, Parse, Triplet
from comem_jax.concepts.parsers import lexicon
from comem_jax.concepts.parsers.tagger import Tag, Token, tag, with_following
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.concepts.parsers.words import singular, split_words

# A noun that heads less than this share of its compounds only describes others: "tennis court".
MIN_HEAD_SHARE = 0.25
# Each subject of "A and B and C ..." gets every edge, so a cap keeps the output linear in size.
MAX_SUBJECTS = 4
# The object of these is seldom what acts next: in "sits on a bench reading", the bench does not.
_SCENERY_RELATIONS = frozenset({"on", "in", "through", "above", "from", "wearing", "riding"})


class Parser(Protocol):
    """Anything that reads the captions of one task and returns one `Parse` for each, in order."""

    def parse(self, captions: Sequence[str]) -> list[Parse]: ...


class RuleParser:
    """Parses English sentences, titles and lists of tags. Accepts any text and keeps no state.

    Pass all of a task's captions in one call: whether an unlisted word is a thing or a
    description of one is learned from how they use it.

    >>> [parse] = RuleParser().parse(["A girl rides a white horse."])
    >>> [(head.name, relation, tail.name) for head, relation, tail in parse.triplets]
    [('white', 'colour', 'horse'), ('girl', 'riding', 'horse')]
    """

    def __init__(self, vocabulary: Vocabulary | None = None) -> None:
        self.vocabulary = vocabulary or Vocabulary()

    def parse(self, captions: Sequence[str]) -> list[Parse]:
        split = [split_words(caption) for caption in captions]
        seen = {singular(word.text) for words in split for word in words}
        tagged = [tag(words, seen) for words in split]
        entities = _learn_entities(tagged)
        return [_Linker(self.vocabulary).read(list(_chunk(tokens, entities))) for tokens in tagged]


def _learn_entities(corpus: Iterable[Sequence[Token]]) -> set[str]:
    """Finds the nouns that name a thing even when they stand before another noun."""
    uses: Counter[str] = Counter()
    heads: Counter[str] = Counter()
    for tokens in corpus:
        for token, following in with_following(tokens):
            if token.tag is Tag.NOUN:
                name = singular(token.text)
                uses[name] += 1
                heads[name] += (
                    following.tag is not Tag.NOUN
                    or bool(following.determiner)
                    or token.text in lexicon.IRREGULAR_PLURALS
                )
    return {name for name, count in uses.items() if heads[name] >= MIN_HEAD_SHARE * count}


class _Phrase(NamedTuple):
    """A noun and the words that describe it. Adjectives on their own have no `head`."""

    head: Concept | None
    attributes: list[tuple[Concept, str]]  # each with its relation to the head
    other_entities: list[Concept]


def _chunk(tokens: Sequence[Token], entities: Set[str]) -> Iterator[_Phrase | Token]:
    """Gathers runs of adjectives and nouns into phrases, and passes other tokens through."""
    run: list[Token] = []
    has_noun = False
    for token, following in with_following(tokens):
        is_content = token.tag in (Tag.NOUN, Tag.ADJECTIVE, Tag.POSSESSIVE)
        if run and not has_noun and _joins_adjectives(token, following):
            continue
        if run and (token.determiner or not is_content):
            yield _phrase(run, entities)
            run, has_noun = [], False
        if is_content:
            run.append(token)
            has_noun |= token.tag is Tag.NOUN
        else:
            yield token
    if run:
        yield _phrase(run, entities)


def _joins_adjectives(token: Token, following: Token) -> bool:
    """True for the comma and the "and" of "long, black and white fur"."""
    return (
        token.tag in (Tag.COMMA, Tag.CONJUNCTION)
        and not following.determiner
        and following.tag in (Tag.ADJECTIVE, Tag.CONJUNCTION)
    )


def _phrase(run: Sequence[Token], entities: Set[str]) -> _Phrase:
    """Makes a phrase whose head is the last noun. Other nouns are `entities` or attributes."""
    nouns = [singular(token.text) for token in run if token.tag is Tag.NOUN]
    head = Concept(nouns.pop(), "entity") if nouns else None
    adjectives = [token for token in run if token.tag is Tag.ADJECTIVE]
    attributes = [(Concept(token.text, "attribute"), token.relation) for token in adjectives]
    attributes += [(Concept(noun, "attribute"), "state") for noun in nouns if noun not in entities]
    others = [Concept(noun, "entity") for noun in nouns if noun in entities]
    return _Phrase(head, attributes, others)


class _Link(NamedTuple):
    """An edge that still lacks its object."""

    sources: tuple[Concept, ...]
    relation: str  # as the built-in schema has it
    words: str = ""  # as the caption has it
    is_passive: bool = False


class _Linker:
    """Reads the chunks of one caption from left to right, and collects what they say."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # Dictionaries, because they drop duplicates and keep the order of mention.
        self.concepts: dict[Concept, None] = {}
        self.triplets: dict[Triplet, None] = {}
        self._start_clause()

    def _start_clause(self) -> None:
        self.subjects: tuple[Concept, ...] = ()
        self.latest: tuple[Concept, ...] = ()  # the noun phrase just read
        self.link: _Link | None = None
        self.fronted: _Link | None = None  # "on the hill is ..." waits for its subject
        self.verb = ""  # waits to see whether it has an object
        self.has_predicate = False
        self.is_negated = False

    def read(self, chunks: Sequence[_Phrase | Token]) -> Parse:
        tags = [chunk.tag if isinstance(chunk, Token) else None for chunk in chunks]
        befores, afters = [Tag.BREAK, *tags], [*tags[1:], None]
        for chunk, before, after in zip(chunks, befores, afters, strict=False):
            if isinstance(chunk, _Phrase):
                self._read_phrase(chunk, before, after)
            else:
                self._read_token(chunk, before, after)
        self._flush_verb()
        return Parse(tuple(self.concepts), tuple(self.triplets))

    def _read_phrase(self, phrase: _Phrase, before: Tag | None, after: Tag | None) -> None:
        if self.is_negated:
            self.is_negated, self.link = False, None
            return
        if phrase.head:
            owners: tuple[Concept, ...] = (phrase.head,)
        else:
            owners = self.subjects if before is Tag.COPULA else ()
        for attribute, relation in phrase.attributes:
            self._describe(attribute, relation, owners)
        self.concepts.update(dict.fromkeys(phrase.other_entities))
        if phrase.head:
            self.concepts[phrase.head] = None
            self._read_entity(phrase.head, before, after)

    def _read_entity(self, entity: Concept, before: Tag | None, after: Tag | None) -> None:
        is_listed = before in (Tag.CONJUNCTION, Tag.COMMA)
        is_subject = not self.link or after in (Tag.VERB, Tag.COPULA, Tag.PARTICIPLE)
        if is_listed and is_subject and self.has_predicate:
            self._flush_verb()
            self._start_clause()  # "a boy reads and a girl sleeps"
        if self.link and (is_listed or before not in (None, Tag.COPULA, Tag.PRONOUN)):
            self._close_link(self.link, entity)
        else:
            others = self.subjects if before is Tag.CONJUNCTION else ()
            self._set_subjects((*others, entity)[-MAX_SUBJECTS:])
        self.latest = (entity,)

    def _set_subjects(self, subjects: tuple[Concept, ...]) -> None:
        self._flush_verb()
        self.subjects, self.link = subjects, None
        if self.fronted:
            self._join(subjects, self.fronted, self.fronted.sources)

    def _close_link(self, link: _Link, entity: Concept) -> None:
        """Gives `link` an object. It stays open for another, as in "in a hat and a coat"."""
        if self.verb and link.relation in lexicon.INTERACTIONS:
            self.verb = ""  # the edge already says it
        self._flush_verb()
        if link.is_passive:
            self._join([entity], link, link.sources)
        elif link.sources:
            self._join(link.sources, link, [entity])
        elif not self.fronted:
            self.fronted = _Link((entity,), link.relation, link.words)

    def _read_token(self, token: Token, before: Tag | None, after: Tag | None) -> None:
        if token.tag in (Tag.VERB, Tag.PARTICIPLE):
            self._read_verb(token, before)
        elif token.tag in (Tag.PREPOSITION, Tag.PASSIVE):
            self._read_preposition(token, before)
        elif token.tag is Tag.NEGATION:
            self.is_negated = True
        elif token.tag is Tag.RELATIVE:
            self._flush_verb()
            self.subjects = self.latest
        elif token.tag is Tag.COPULA:
            self.has_predicate, self.link = True, None
        elif token.tag is Tag.BREAK and not (token.text.isalpha() and after is Tag.PARTICIPLE):
            # "while smiling" is left out: it goes on about the same subject.
            self._flush_verb()
            self._start_clause()
        elif self.verb or (token.tag is Tag.COMMA and not self.subjects):
            # No object is coming: "a dog runs, ...", "near the road, ...".
            self._flush_verb()
            self.link = None

    def _read_verb(self, verb: Token, before: Tag | None) -> None:
        self._flush_verb()
        if self.is_negated:
            self.is_negated, self.link = False, _Link(self.subjects, "")
            return
        follows_object = before is None and self.has_predicate and verb.tag is Tag.PARTICIPLE
        if follows_object and self.link and self.link.relation not in _SCENERY_RELATIONS:
            self.subjects = self.latest  # "a man holds a dog wearing a hat"
        self.verb, self.has_predicate = verb.text, True
        relation = lexicon.INTERACTIONS.get(verb.text, lexicon.OTHER_INTERACTION)
        self.link = _Link(self.subjects, relation, verb.text) if self.subjects else None

    def _read_preposition(self, token: Token, before: Tag | None) -> None:
        relation = lexicon.INTERACTIONS.get(f"{self.verb} {token.text}", token.relation)
        # These describe the noun they follow; the others place the subject of the clause.
        binds_tightly = token.text in ("of", "with", "in") or token.tag is Tag.PASSIVE
        follows_noun = before is None and not self.verb and bool(self.subjects)
        sources = self.latest if binds_tightly and follows_noun else self.subjects
        is_passive = token.tag is Tag.PASSIVE  # its ends are swapped, so its words no longer fit
        words = relation if is_passive else f"{self.verb} {token.text}".strip()
        self.link = _Link(sources, relation, words, is_passive)

    def _flush_verb(self) -> None:
        if self.verb:  # it found no object, so it describes its subjects
            self._describe(Concept(self.verb, "attribute"), "action", self.subjects)
            self.verb = ""

    def _describe(self, attribute: Concept, usual: str, owners: Sequence[Concept]) -> None:
        if relation := self.vocabulary.attribute_relation(attribute.name, usual):
            self._add([attribute], relation, owners)

    def _join(self, heads: Iterable[Concept], link: _Link, tails: Sequence[Concept]) -> None:
        self._add(heads, self.vocabulary.between(link.words, link.relation), tails)

    def _add(self, heads: Iterable[Concept], relation: str, tails: Sequence[Concept]) -> None:
        for head in heads:
            self.concepts[head] = None
            for tail in tails:
                if relation and head.name != tail.name:
                    self.triplets[Triplet(head, relation, tail)] = None

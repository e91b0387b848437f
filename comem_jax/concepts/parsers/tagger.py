"""Gives each word of a caption its part of speech, from the lexicon, its ending and context."""

from collections.abc import Iterator, Sequence, Set
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from comem_jax.concepts.parsers import lexicon
from comem_jax.concepts.parsers.words import (
    Word,
    ing_form,
    is_participle,
    looks_like_adjective,
    looks_like_adverb,
    singular,
)


class Tag(Enum):
    """A part of speech."""

    NOUN = auto()
    ADJECTIVE = auto()
    VERB = auto()  # runs, run, ran
    PARTICIPLE = auto()  # running
    PREPOSITION = auto()
    PASSIVE = auto()  # surrounded by
    COPULA = auto()
    PRONOUN = auto()
    RELATIVE = auto()
    POSSESSIVE = auto()
    CONJUNCTION = auto()
    COMMA = auto()
    BREAK = auto()
    NEGATION = auto()
    FILLER = auto()


class Token(NamedTuple):
    """A tagged word or fixed phrase. `relation` is the schema's name for it, where it has one."""

    text: str
    tag: Tag
    relation: str = ""
    determiner: str = ""


_EDGE = Token("", Tag.BREAK)
_PREDICATES = (Tag.VERB, Tag.PARTICIPLE, Tag.COPULA)

# Later entries win where a word is listed twice.
_KNOWN: dict[str, tuple[Tag, str]] = {
    **dict.fromkeys(lexicon.FILLERS, (Tag.FILLER, "")),
    **dict.fromkeys(lexicon.PRONOUNS, (Tag.PRONOUN, "")),
    **dict.fromkeys(lexicon.COPULAS, (Tag.COPULA, "")),
    **dict.fromkeys(lexicon.CONJUNCTIONS, (Tag.CONJUNCTION, "")),
    **dict.fromkeys(lexicon.RELATIVES, (Tag.RELATIVE, "")),
    **dict.fromkeys(lexicon.CLAUSE_BREAKS, (Tag.BREAK, "")),
    **dict.fromkeys(lexicon.COMMAS, (Tag.COMMA, "")),
    **dict.fromkeys(lexicon.NEGATIONS, (Tag.NEGATION, "")),
    **{text: (Tag.ADJECTIVE, relation) for text, relation in lexicon.ADJECTIVES.items()},
    **{text: (Tag.PREPOSITION, relation) for text, relation in lexicon.PREPOSITIONS.items()},
    **{text: (Tag.PASSIVE, relation) for text, relation in lexicon.PASSIVES.items()},
    "'s": (Tag.POSSESSIVE, ""),
}
_LONGEST_PHRASE = max(len(text.split()) for text in _KNOWN)


def tag(words: Sequence[Word], vocabulary: Set[str]) -> list[Token]:
    """Tags one caption. `vocabulary` holds the singular of every word in the corpus.

    Verbs come back in their "-ing" form; nouns keep their number.
    """
    tokens = list(_drop_fillers(list(_look_up(words, vocabulary))))
    clause = _Clause(is_prose=_is_prose(tokens))
    tagged = []
    for token, following in with_following(tokens):
        tagged.append(clause.resolve(token, following))
        clause.advance(tagged[-1])
    return tagged


def with_following(tokens: Sequence[Token]) -> Iterator[tuple[Token, Token]]:
    """Pairs each token with the next, and the last with a break."""
    return pairwise([*tokens, _EDGE])


def _look_up(words: Sequence[Word], vocabulary: Set[str]) -> Iterator[Token]:
    """Tags without context, taking the longest known phrase at each step."""
    texts = [word.text for word in words]
    start = 0
    while start < len(words):
        for end in range(min(start + _LONGEST_PHRASE, len(words)), start, -1):
            text = " ".join(texts[start:end])
            if text in _KNOWN:
                token = Token(text, *_KNOWN[text])
                break
        else:
            token = _tag_by_ending(text, vocabulary)
        yield token._replace(determiner=words[start].determiner)
        start = end


def _tag_by_ending(word: str, vocabulary: Set[str]) -> Token:
    if is_participle(word, "ing"):
        return Token(word, Tag.PARTICIPLE)
    if word.endswith("ish"):
        for stem in (word[:-3], word[:-3] + "e"):
            if stem in lexicon.ADJECTIVES or stem == "gray":
                stem = lexicon.SPELLINGS.get(stem, stem)
                return Token(stem, Tag.ADJECTIVE, lexicon.ADJECTIVES[stem])
    if is_participle(word, "ed") or looks_like_adjective(word):
        return Token(word, Tag.ADJECTIVE, "state")
    if looks_like_adverb(word) or singular(word) in lexicon.DETERMINERS:  # "thousands"
        return Token(word, Tag.FILLER)
    # "-y" alone proves nothing (factory, puppy), unless the corpus also has the stem (chalk-y).
    if word.endswith("y") and len(word) > 5 and word[:-1] in vocabulary:
        return Token(word, Tag.ADJECTIVE, "state")
    return Token(word, Tag.NOUN)


def _drop_fillers(tokens: Sequence[Token]) -> Iterator[Token]:
    """Removes fillers and shades. Their determiner passes on: "a very tall tree"."""
    determiner = ""
    for token, following in with_following(tokens):
        determiner = token.determiner or determiner
        is_shade = token.text in lexicon.SHADES and following.relation == "colour"
        if token.tag is Tag.FILLER and token.text.endswith(" of"):
            determiner = "some"  # "a group of dogs" is plural, whatever its article
        elif token.tag is not Tag.FILLER and not (is_shade and not following.determiner):
            yield token._replace(determiner=determiner)
            determiner = ""


def _is_prose(tokens: Sequence[Token]) -> bool:
    """Whether this is a sentence, not a title or tag list such as "steel diving watches"."""
    if len(tokens) == 2 and singular(tokens[1].text) == tokens[1].text:
        return singular(tokens[0].text) != tokens[0].text  # "dogs run"
    return any(
        token.determiner.isalpha() or (token.tag is Tag.PREPOSITION and token.text != "of")
        for token in tokens
    )


class _Clause:
    """What has been read so far, as far as it helps to tag the next word."""

    def __init__(self, is_prose: bool) -> None:
        self.is_prose = is_prose
        self.previous = _EDGE
        self.determiner = ""  # of the noun phrase being read
        self.has_verb = False
        self.may_be_plural = False

    def advance(self, token: Token) -> None:
        if token.determiner or token.tag not in (Tag.NOUN, Tag.ADJECTIVE):
            self.determiner = token.determiner
        if token.tag is Tag.BREAK:
            self.has_verb = self.may_be_plural = False
        elif token.determiner and self.previous.tag is Tag.CONJUNCTION:
            self.has_verb = False  # a second subject may be starting
        self.has_verb |= token.tag in _PREDICATES
        self.may_be_plural |= token.tag is Tag.CONJUNCTION or _is_plural(token)
        self.previous = token

    def resolve(self, token: Token, following: Token) -> Token:
        """Settles a word that can be more than one part of speech."""
        ends_phrase = bool(following.determiner) or not _continues_phrase(following)
        if token.tag is Tag.PARTICIPLE:
            return self._resolve_ing(token, ends_phrase)
        if token.tag is Tag.POSSESSIVE and self.previous.tag is not Tag.NOUN:
            return token._replace(tag=Tag.COPULA)
        if token.text in lexicon.ALSO_NOUNS and self._is_used_as_noun(token, following):
            return token._replace(tag=Tag.NOUN, relation="")
        if verb := self._finite_verb(token, following):
            return Token(verb, Tag.VERB)
        return token

    def _resolve_ing(self, token: Token, ends_phrase: bool) -> Token:
        """Tells "a man painting" from "a painting" and "a smiling man"."""
        previous = self.previous
        before_noun = previous is _EDGE or previous.tag in (Tag.ADJECTIVE, Tag.PREPOSITION)
        takes_object = token.text in lexicon.INTERACTIONS  # "a girl in red holding flowers"
        is_modifier = bool(token.determiner) or (before_noun and not takes_object)
        if is_modifier and not ends_phrase:
            return token._replace(tag=Tag.ADJECTIVE, relation="action")
        if is_modifier and (token.determiner or self.determiner):
            return token._replace(tag=Tag.NOUN)
        return token

    def _is_used_as_noun(self, token: Token, following: Token) -> bool:
        if following.tag in (Tag.CONJUNCTION, Tag.COMMA) and token.relation == "colour":
            return False  # "an orange and white cat"
        if _continues_phrase(following) and not following.determiner:
            return False
        return bool(token.determiner or self.determiner) or self.previous.tag is Tag.NOUN

    def _finite_verb(self, token: Token, following: Token) -> str:
        """The "-ing" form of `token` if it is a verb here, as in "a dog runs"; else ""."""
        if token.determiner or not self.is_prose or token.tag not in (Tag.NOUN, Tag.ADJECTIVE):
            return ""
        if token.text in lexicon.IRREGULAR_PASTS:
            return ing_form(lexicon.IRREGULAR_PASTS[token.text])
        if token.tag is Tag.ADJECTIVE:
            is_active = self.previous.tag is Tag.NOUN and following.text != "by"
            return _PAST_TO_ING.get(token.text, "") if is_active and not self.has_verb else ""
        verb = singular(token.text)
        if verb in lexicon.VERBS:
            is_verb = self._expects_verb(token, following)
        else:
            is_verb = token.text.endswith("s") and self._cannot_be_plural_noun(token, following)
        return ing_form(verb) if is_verb else ""

    def _expects_verb(self, token: Token, following: Token) -> bool:
        """Whether a word that can be noun or verb ("waves", "walk") is the verb."""
        previous = self.previous
        has_complement = bool(following.determiner) or following.tag is Tag.PREPOSITION
        if previous.tag in (Tag.PRONOUN, Tag.RELATIVE) or previous.text == "to":
            return True
        if previous.tag in (Tag.CONJUNCTION, Tag.COMMA):
            return has_complement or (self.has_verb and previous.tag is Tag.CONJUNCTION)
        if previous.tag is Tag.ADJECTIVE:  # "a girl in red jumps", but not "the big waves"
            return _is_plural(token) and not (self.has_verb or self.determiner) and has_complement
        if previous.tag is not Tag.NOUN or following.text == "of" or following.tag is Tag.COPULA:
            return False
        if _is_plural(previous):
            return True
        if _is_plural(token):
            return not self.has_verb or self.determiner in ("a", "an", "another")
        return self.may_be_plural and has_complement and not self.has_verb

    def _cannot_be_plural_noun(self, token: Token, following: Token) -> bool:
        """Finds unlisted verbs: "a chef stirs", "the chef stirs the soup"."""
        if self.has_verb or self.previous.tag is not Tag.NOUN or not _is_plural(token):
            return False
        return self.determiner in ("a", "an") or following.determiner in ("a", "an", "the")


def _past_form(verb: str) -> str:
    return verb[:-1] + "ied" if verb.endswith("ry") else ing_form(verb)[:-3] + "ed"


_PAST_TO_ING = {_past_form(verb): ing_form(verb) for verb in sorted(lexicon.VERBS)}


def _is_plural(token: Token) -> bool:
    return token.tag is Tag.NOUN and singular(token.text) != token.text


def _continues_phrase(token: Token) -> bool:
    return token.tag in (Tag.NOUN, Tag.ADJECTIVE)

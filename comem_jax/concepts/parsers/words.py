"""Splits text into words and undoes their inflections, one word at a time."""

import re
import unicodedata
from typing import NamedTuple

from comem_jax.concepts.parsers import lexicon

MAX_WORD_LENGTH = 30

_TOKEN = re.compile(
    r"""
    \b[a-z]-[a-z]{3,}\b             # t-shirt, x-ray: every other hyphen separates two words
    | n't\b | '(?:s|re|m|ll|ve|d)\b
    | \b\w+n(?='t\b)'t              # isn't
    | \bo'clock\b
    | \w+
    | [.,;:!?()\[\]|&+/] | (?<=\s)-
    """,
    re.VERBOSE,
)
_ADJECTIVE_ENDING = re.compile(
    r"..(ous|ful|less|like|ular|ical|[crt]ial|ional|ental|oidal|[st]ive|escent|[nm]ese"
    r"|[eao]rable|(etr|ist|ot|ph)ic|(zz|ff|ch|sh|[cln]k|mp|ng|sp|[kw]l)y)$"
)
_ADVERB_ENDING = re.compile(r"..([cdghkmnprstwx]|al|ul|[cfgnrstuv]e|[adpsz]i)ly$")
_SHORT_SYLLABLE = re.compile(r"[^aeiou]*[aeiou][^aeiouwxy]")


class Word(NamedTuple):
    """A word or punctuation mark, and the determiner or number just before it, if any."""

    text: str
    determiner: str = ""


def split_words(caption: str) -> list[Word]:
    """Splits a caption into lower-case words in one spelling, without other scripts or symbols."""
    words = []
    determiner = ""
    for token in _TOKEN.findall(fold(caption)):
        if token in lexicon.DETERMINERS or token.isdigit():
            determiner = token
        elif _is_readable(token):
            text = "not" if token.endswith("n't") else lexicon.SPELLINGS.get(token, token)
            words.append(Word(text, determiner))
            determiner = ""
    return words


def fold(text: str) -> str:
    """Removes case and accents."""
    # One character at a time, as normalising a long run of accents takes quadratic time.
    plain = "".join(unicodedata.normalize("NFKD", character) for character in text).casefold()
    plain = plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("_", " ")
    # Only Latin accents go: in other scripts a mark changes the letter.
    return "".join(character for character in plain if not "\u0300" <= character <= "\u036f")


def _is_readable(token: str) -> bool:
    """False for serial numbers, lone letters and words in other scripts."""
    if not token.isascii() or len(token) > MAX_WORD_LENGTH:
        return False
    if len(token) == 1:
        return token == "i" or not token.isalnum()
    return not any(character.isdigit() for character in token)


def singular(word: str) -> str:
    """Undoes a final "s": dogs -> dog, carries -> carry. Glass, bus and jeans stay."""
    if word in lexicon.IRREGULAR_PLURALS:
        return lexicon.IRREGULAR_PLURALS[word]
    if word in lexicon.NOT_PLURALS or len(word) <= 3 or word.endswith(("ss", "us", "is")):
        return word
    if word.endswith("ies") and len(word) > 4:
        return word[:-3] + "y"
    if word.endswith(("sses", "shes", "ches", "xes", "zzes")):
        return word[:-2]
    return word.removesuffix("s")


def ing_form(verb: str) -> str:
    """Adds "ing": run -> running, ride -> riding, lie -> lying."""
    if verb.endswith("ie"):
        return verb[:-2] + "ying"
    if verb.endswith("e") and not verb.endswith("ee"):
        return verb[:-1] + "ing"
    if _SHORT_SYLLABLE.fullmatch(verb):
        return verb + verb[-1] + "ing"
    return verb + "ing"


def is_participle(word: str, ending: str) -> bool:
    """Whether `ending` ("ing" or "ed") is an inflection here, unlike in "string" or "sled"."""
    return (
        word.endswith(ending)
        and word not in lexicon.NOT_PARTICIPLES
        and len(word) > len(ending) + 1
        and any(letter in "aeiouy" for letter in word.removesuffix(ending))
    )


def looks_like_adjective(word: str) -> bool:
    return word not in lexicon.NOT_ADJECTIVES and _ADJECTIVE_ENDING.search(word) is not None


def looks_like_adverb(word: str) -> bool:
    return _ADVERB_ENDING.search(word) is not None

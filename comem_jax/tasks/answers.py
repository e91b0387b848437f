"""How an answer is compared with people's, by the rules of each benchmark."""

import re
from functools import lru_cache

from comem_jax.data.examples import Answers

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_CONTRACTIONS = """'twas ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't
    haven't he'd he's how'd how'll how's isn't it'd it'll ma'am might've mightn't must've mustn't
    needn't not've o'clock oughtn't shan't should've shouldn't somebody'll somebody's someone'd
    someone'll someone's something'd something'll that's there'd there're there's they'd they'll
    they're they've wasn't we've weren't what'll what're what's what've when's where'd where's
    where've who'd who'll who's who've why'll why're why's won't would've wouldn't y'all you'd
    you'll you're you've 'ow's'at couldn't've hadn't've he'd've it'd've mightn't've she'd've
    shouldn't've somebody'd've someone'd've something'd've there'd've they'd've we'd've who'd've
    wouldn't've y'all'd've y'all'll you'd've""".split()  # noqa: SIM905
_SPELLINGS = {
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    **{w[:i] + w[i + 1 :]: w for w in _CONTRACTIONS for i in range(len(w)) if w[i] == "'"},
    "none": "0",
    "somebody'd": "somebodyd",  # the official table has this one backwards
}
_MOST_PERIODS = 32  # the official code passes a flag where a count belongs


def accuracy(prediction: str, target: Answers) -> float:
    """The credit, from 0 to 1, that `prediction` earns.

    `target.scoring` decides what is normalised first:

        vqa         both sides, but only when the people disagree
        vqacl       the prediction; and the people's punctuation, when they disagree
        normalised  both sides
        tdiuc       nothing
    """
    prediction, answers = _trimmed(prediction), [_trimmed(a) for a in target.given]
    rule, disagree = target.scoring, len(set(answers)) > 1
    if rule == "normalised" or (rule == "vqa" and disagree):
        prediction, answers = normalised(prediction), [normalised(a) for a in answers]
    elif rule == "vqacl":
        prediction = normalised(prediction)
        answers = [_unpunctuated(a) for a in answers] if disagree else answers
    return credit(answers.count(prediction), len(answers))


def credit(matches: int, answers: int) -> float:
    """The mean of min(1, matches / 3) with each answer left out in turn: 0, 0.3, 0.6, 0.9 or 1.

    That takes many people. Up to three answers are taken for alternatives, each wholly right.
    """
    if answers <= 3:
        return float(matches > 0)
    return (matches * min(matches - 1, 3) + (answers - matches) * min(matches, 3)) / (3 * answers)


@lru_cache(maxsize=2**16)
def normalised(answer: str) -> str:
    """Without punctuation, case or articles, with numbers as digits and apostrophes restored."""
    words = _unpunctuated(_trimmed(answer)).lower().split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in _ARTICLES)


def _trimmed(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def _unpunctuated(answer: str) -> str:
    result, has_thousands = answer, bool(re.search(r"\d,\d", answer))
    for mark in _MARKS:
        is_loose = has_thousands or f"{mark} " in answer or f" {mark}" in answer
        result = result.replace(mark, "" if is_loose else " ")
    return re.sub(r"\.(?!\d)", "", result, count=_MOST_PERIODS)

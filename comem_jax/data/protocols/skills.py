"""Which of VQACL's skills a question needs.

The question types of eight skills are those in the authors' test partitions. Those of "judge" and
"recognition", and the whole of the map for TDIUC, are model-labelled.
"""

from functools import lru_cache

from comem_jax.data.examples import Answers

# Each skill's VQA v2 question types, which are the words that a question starts with.
_OPENINGS = {
    "recognition": "",  # all the rest
    "location": "where, what room is",
    "judge": "is, are, was",
    "commonsense": "does, do, has, can you, could",
    "count": "how many, what number is",
    "action": "what is the man, what is the woman, what is the person, is the man, is the woman, "
    "is the person, is this person, is he, are they",
    "color": "what color, what is the color of the",
    "type": "what kind of, what type of",
    "subcategory": "none of the above, what time, what sport is, what animal is, what brand",
    "causal": "why",
}
_BY_OPENING = {start: skill for skill, text in _OPENINGS.items() for start in text.split(", ")}
_BY_TDIUC_TYPE = {
    "object_recognition": "recognition",
    "positional_reasoning": "location",
    "object_presence": "judge",
    "absurd": "judge",  # of whether the question applies at all
    "utility_affordance": "commonsense",
    "sentiment_understanding": "commonsense",
    "counting": "count",
    "activity_recognition": "action",
    "color": "color",
    "attribute": "type",
    "scene_recognition": "subcategory",
    "sport_recognition": "subcategory",
}

TEN = tuple(_OPENINGS)
SETS = {"ten": TEN, "four": ("recognition", "judge", "count", "color")}


def one_of_ten(question: str, answers: Answers) -> str:
    kind = answers.question_type.lower()
    return _BY_TDIUC_TYPE.get(kind) or _by_longest_opening(kind or question.lower())


def one_of_four(question: str, answers: Answers) -> str:
    otherwise = "color" if one_of_ten(question, answers) == "color" else "recognition"
    return {"yes/no": "judge", "number": "count"}.get(answers.answer_type, otherwise)


@lru_cache(maxsize=256)
def _by_longest_opening(text: str) -> str:
    openings = (start for start in _BY_OPENING if f"{text} ".startswith(f"{start} "))
    return _BY_OPENING[max(openings, key=len, default="")]

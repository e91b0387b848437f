"""Finds the test statements that join two concepts which training only ever shows apart."""

from collections import defaultdict
from dataclasses import replace

from comem_jax.data.examples import Annotated, Example, Task, Truth, example_of

# Model-labelled. A preposition is a concept only where it is the word that is tested.
_FILLERS = set("a an the and or is are has have its his her their 's".split())  # noqa: SIM905
_PREPOSITIONS = set(
    """of on in at to by with for from over under above below behind beside near next inside outside
    into onto along across around against between through beneath underneath atop up down off
    out""".split()  # noqa: SIM905
)


def with_novel_pairs(tasks: list[Task]) -> list[Task]:
    """The matching tasks, each with those of its test pairs as `unseen`."""
    companions: dict[str, set[str]] = defaultdict(set)
    for text in {text for task in tasks for example in task.train for text in example.texts}:
        for word in text.split():
            companions[word].update(text.split())

    def is_novel(statement: str, foil: str) -> bool:
        words = set(statement.split()) - _FILLERS
        differing = words - set(foil.split())
        tested = (differing - _PREPOSITIONS or differing) & companions.keys()
        partners = (words - differing - _PREPOSITIONS) & companions.keys()
        return any(partners - companions[word] for word in tested)

    def novel_pairs(example: Example) -> Example:
        texts = []
        for text, truth in example.pairs:
            if truth.foil and is_novel(text, truth.foil):
                texts += [Annotated(text, truth), Annotated(truth.foil, Truth(False))]
        return example_of(example.image, texts)

    return [replace(t, unseen=[e for e in map(novel_pairs, t.test) if e.texts]) for t in tasks]

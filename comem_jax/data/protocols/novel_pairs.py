"""Finds the test statements that join two concepts which training only ever shows apart."""

from collections import defaultdict
from dataclasses import replace

from comem_jax.data.examples import Example, Statement, Task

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
    for text in {text for task in tasks for example in task.train for text in example.captions}:
        for word in text.split():
            companions[word].update(text.split())

    def is_novel(statement: Statement) -> bool:
        words = set(statement.split()) - _FILLERS
        differing = words - set(statement.foil.split())
        tested = (differing - _PREPOSITIONS or differing) & companions.keys()
        partners = (words - differing - _PREPOSITIONS) & companions.keys()
        return any(partners - companions[word] for word in tested)

    def novel_pairs(example: Example) -> Example:
        true = (text for text in example.captions if isinstance(text, Statement) and text.foil)
        pairs = ((text, Statement(text.foil, False)) for text in filter(is_novel, true))
        return Example(example.image, tuple(text for pair in pairs for text in pair))

    return [replace(t, unseen=[e for e in map(novel_pairs, t.test) if e.captions]) for t in tasks]

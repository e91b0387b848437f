"""The built-in relations that may label an edge of the concept graph (Eq. 1)."""

from typing import Literal, NamedTuple, Self


class Relation(NamedTuple):
    """An edge type. Its tail is always an entity; `prompt` names it for the text tower."""

    name: str
    family: str
    head_kind: Literal["attribute", "entity"]
    prompt: str

    @classmethod
    def named(cls, name: str, head_kind: Literal["attribute", "entity"]) -> Self:
        """Makes a relation for a user's schema, or for new words that a dynamic schema has met."""
        if head_kind == "attribute":
            return cls(name, name, head_kind, f"the {name} of something")
        return cls(name, "other", head_kind, f"one thing {name} another")


RELATIONS: tuple[Relation, ...] = (
    Relation("colour", "colour", "attribute", "the color of something"),
    Relation("material", "material", "attribute", "the material something is made of"),
    Relation("size", "size", "attribute", "the size of something"),
    Relation("state", "state", "attribute", "the appearance of something"),
    Relation("action", "action", "attribute", "what something is doing"),
    Relation("on", "spatial", "entity", "one thing on another"),
    Relation("in", "spatial", "entity", "one thing in another"),
    Relation("under", "spatial", "entity", "one thing below another"),
    Relation("above", "spatial", "entity", "one thing above another"),
    Relation("near", "spatial", "entity", "one thing next to another"),
    Relation("left of", "spatial", "entity", "one thing to the left of another"),
    Relation("right of", "spatial", "entity", "one thing to the right of another"),
    Relation("behind", "spatial", "entity", "one thing behind another"),
    Relation("in front of", "spatial", "entity", "one thing in front of another"),
    Relation("with", "spatial", "entity", "one thing together with another"),
    Relation("around", "spatial", "entity", "one thing surrounding another"),
    Relation("between", "spatial", "entity", "one thing between others"),
    Relation("through", "spatial", "entity", "one thing passing through another"),
    Relation("towards", "spatial", "entity", "one thing heading towards another"),
    Relation("from", "spatial", "entity", "one thing coming from another"),
    Relation("of", "spatial", "entity", "one thing that is part of another"),
    Relation("wearing", "interaction", "entity", "someone wearing something"),
    Relation("holding", "interaction", "entity", "someone holding something"),
    Relation("riding", "interaction", "entity", "someone riding something"),
    Relation("carrying", "interaction", "entity", "someone carrying something"),
    Relation("playing", "interaction", "entity", "someone playing with something"),
    Relation("watching", "interaction", "entity", "someone looking at something"),
    Relation("eating", "interaction", "entity", "someone eating something"),
    Relation("chasing", "interaction", "entity", "someone chasing something"),
    Relation("interacting with", "interaction", "entity", "someone doing something to something"),
)

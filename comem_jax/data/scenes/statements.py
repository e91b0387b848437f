"""Matching tasks on the built-in scenes, in which every text is true as often as it is false."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from comem_jax.data.examples import Annotated, Example, Task, Truth, example_of
from comem_jax.data.scenes.captioned import (
    DOMAINS,
    Scene,
    SceneImage,
    SceneObject,
    View,
    scene_images,
)

_DOMAIN = "studio"

# Each gives a statement with a gap, and the word that fills it. A colour or a shape picks out one
# object of a scene, so any other word in the gap makes the statement false.
FAMILIES: dict[str, Callable[[View], tuple[str, str]]] = {
    "spatial": lambda v: (f"the {v.subject.shape} {{}} the {v.other.shape}", v.relation),
    "size": lambda v: (f"the {{}} {v.subject.colour} {v.subject.shape}", v.subject.size),
    "material": lambda v: (f"the {{}} {v.subject.colour} {v.subject.shape}", v.subject.material),
    "color": lambda v: (f"the {{}} {v.subject.shape}", v.subject.colour),
    "shape": lambda v: (f"the {v.subject.colour} {{}}", v.subject.shape),
}


def matching_task(family: str, *, train: int, val: int, test: int) -> Task:
    """One family's statements about that many scenes. All families share the scenes.

    A third of the pairs of a colour and a shape are never shown or named, except in `unseen`.
    """

    def is_seen(scene: Scene) -> bool:
        return not any(is_unseen(view.subject) for view in scene.views)

    def split(name: str, count: int) -> list[Example]:
        return _balanced(family, scene_images(_DOMAIN, name, count, is_seen))

    novel = scene_images(_DOMAIN, "test", test, lambda s: is_unseen(s.first) & is_unseen(s.second))
    unseen = _balanced(family, novel)
    return Task(
        family,
        split("train", train),
        split("val", val),
        split("test", test),
        unseen=unseen,
        kind="matching",
    )


def is_unseen(item: SceneObject) -> bool:
    domain = DOMAINS[_DOMAIN]
    return (domain.colours.index(item.colour) - domain.shapes.index(item.shape)) % 3 == 0


def _balanced(family: str, images: Sequence[SceneImage]) -> list[Example]:
    """Two scenes that fill one gap with different words each take the other's as their foil."""
    waiting: dict[str, list[tuple[SceneImage, str]]] = defaultdict(list)
    statements: dict[SceneImage, list[Annotated]] = {image: [] for image in images}
    for image in images:
        for frame, word in map(FAMILIES[family], image.scene.views):
            partner = next((entry for entry in waiting[frame] if entry[1] != word), None)
            if partner is None:
                waiting[frame].append((image, word))
                continue
            waiting[frame].remove(partner)
            ours, theirs = frame.format(word), frame.format(partner[1])
            for owner, text, foil in ((image, ours, theirs), (partner[0], theirs, ours)):
                statements[owner] += [
                    Annotated(text, Truth(True, foil)),
                    Annotated(foil, Truth(False)),
                ]
    return [example_of(image, texts) for image, texts in statements.items() if texts]

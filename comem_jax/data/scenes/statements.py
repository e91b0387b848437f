"""Makes matching tasks on the built-in scenes, in which each text is as often true as false."""

from collections import defaultdict
from collections.abc import Callable

from comem_jax.data.examples import Annotated, Example, Task, example_of, with_foil
from comem_jax.data.scenes import captioned
from comem_jax.data.scenes.captioned import Scene, SceneImage, SceneObject, View
from comem_jax.data.splits.making import SPLITS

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


def matching_task(family: str, **sizes: int) -> Task:
    """Makes one family's statements about `sizes` scenes by split. All families share them.

    A third of the pairs of a colour and a shape are never shown or named, except in `unseen`.
    """

    def is_seen(scene: Scene) -> bool:
        return not any(is_unseen(view.subject) for view in scene.views)

    def is_novel(scene: Scene) -> bool:
        return all(is_unseen(view.subject) for view in scene.views)

    train, val, test = (_balanced(family, s, sizes[s], is_seen) for s in SPLITS)
    unseen = _balanced(family, "test", sizes["test"], is_novel)
    return Task(family, train, val, test, unseen=unseen, kind="matching")


def is_unseen(item: SceneObject) -> bool:
    domain = captioned.DOMAINS[_DOMAIN]
    return (domain.colours.index(item.colour) - domain.shapes.index(item.shape)) % 3 == 0


def _balanced(
    family: str, split: str, count: int, wanted: Callable[[Scene], bool]
) -> list[Example]:
    """Pairs scenes that fill one gap with different words. Each takes the other's as its foil."""
    images = captioned.scene_images(_DOMAIN, split, count, wanted)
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
                statements[owner] += with_foil(text, foil)
    return [example_of(image, texts) for image, texts in statements.items() if texts]

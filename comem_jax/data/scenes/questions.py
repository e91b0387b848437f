"""Questions about the built-in scenes. No wording makes one of a skill's answers likelier."""

from collections.abc import Sequence

from comem_jax.data.examples import Annotated, Answers, Example, Task, example_of
from comem_jax.data.scenes.captioned import DOMAINS, SceneImage, View, fixed_rng, scene_images
from comem_jax.data.splits.making import SPLITS

SKILLS = ("recognition", "location", "judge", "count", "color", "material")

_SIDES = {"to the left of": "left", "to the right of": "right", "above": "top", "below": "bottom"}
_ANSWER_TYPES = {"judge": "yes/no", "count": "number"}


def question_task(
    name: str, domain: str, skills: Sequence[str], shape: str = "", **sizes: int
) -> Task:
    """A question of each skill about each object of the scenes, or about those of one `shape`."""

    def examples(split: str) -> list[Example]:
        asked = (_asked(i, skills, shape) for i in scene_images(domain, split, sizes[split]))
        return [example for example in asked if example.texts]

    train, val, test = map(examples, SPLITS)
    return Task(name, train, val, test, kind="vqa")


def _asked(image: SceneImage, skills: Sequence[str], shape: str) -> Example:
    views = [view for view in image.scene.views if shape in ("", view.subject.shape)]
    questions = []
    for view in views:
        for skill, (text, answer) in _questions(image, view).items():
            if skill in skills:
                answers = Answers((answer,), skill, _ANSWER_TYPES.get(skill, "other"))
                questions.append(Annotated(text, answers))
    return example_of(image, questions)


def _questions(image: SceneImage, view: View) -> dict[str, tuple[str, str]]:
    """Each skill's question about the view's subject, and the answer."""
    item, rng = view.subject, fixed_rng(f"{image.name}/{view.subject}")
    others = [colour for colour in DOMAINS[image.domain].colours if colour != item.colour]
    guess = item.colour if rng.randint(2) else rng.choice(others)
    size = rng.choice(["small", "large"])
    count = (item.size == size) + (view.other.size == size)
    return {
        "recognition": (f"What shape is the {item.colour} object?", item.shape),
        "location": (f"Where is the {item.shape}?", _SIDES[view.relation]),
        "judge": (f"Is the {item.shape} {guess}?", "yes" if guess == item.colour else "no"),
        "count": (f"How many {size} objects are there, the {item.shape} included?", str(count)),
        "color": (f"What color is the {item.shape}?", item.colour),
        "material": (f"What is the surface of the {item.shape} like?", item.material),
    }

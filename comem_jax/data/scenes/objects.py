"""Makes pictures of one object, whose colour and shape are its class."""

import io
import itertools
from dataclasses import dataclass
from functools import lru_cache

from comem_jax.common.errors import UserError
from comem_jax.data.examples import CLASSIFICATION, Example, Label, Origin, Task
from comem_jax.data.labels import TEMPLATE, prompt
from comem_jax.data.scenes import painting
from comem_jax.data.scenes.captioned import DOMAINS, fixed_rng
from comem_jax.data.splits.making import SPLITS

# Each has two colours of each shape. Every domain after the first repeats three earlier classes.
CLASSES = {
    "studio": """red circle, blue circle, green square, yellow square, blue triangle,
        orange triangle, yellow star, purple star, red hexagon, green hexagon""",
    "sketch": """red circle, brown circle, blue triangle, green triangle, purple star, pink star,
        red heart, pink heart, blue flower, purple flower""",
    "neon": """green square, pink square, red hexagon, cyan hexagon, pink heart, orange heart,
        yellow crescent, cyan crescent, green diamond, orange diamond""",
    "mosaic": """red circle, black circle, blue triangle, yellow triangle, green diamond,
        cyan diamond, red cross, black cross, yellow arrow, blue arrow""",
}
_PLACES = range(56, painting.SIDE - 55, 8)  # of a centre on each axis; whole mosaic tiles apart
_LOOKS = list(itertools.product(painting.RADII, painting.MATERIALS, _PLACES, _PLACES))


@dataclass(frozen=True)
class ObjectImage:
    """An `ImageSource` that paints its object when it is read."""

    domain: str
    figure: painting.Figure

    def read_bytes(self) -> bytes:
        """Paints the object as a 224x224 RGB PNG."""
        return _painted(self)

    @property
    def name(self) -> str:
        *words, (x, y) = self.figure
        return f"{self.domain} picture of a {' '.join(words)} at {x}, {y}"

    def __str__(self) -> str:
        return self.name


@lru_cache(maxsize=2048)
def _painted(image: ObjectImage) -> bytes:
    encoded = io.BytesIO()
    DOMAINS[image.domain].style([image.figure]).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def classification_task(domain: str, template: str = "", **sizes: int) -> Task:
    """Makes a task of one domain's classes, which take turns to fill each split.

    Each split is a fixed sequence, so it depends on no seed and on no other split's size.
    """
    template = template or TEMPLATE
    names = [name.strip() for name in CLASSES[domain].split(",")]
    orders = {name: fixed_rng(f"{domain}/{name}").permutation(len(_LOOKS)) for name in names}
    most = len(_LOOKS) // len(SPLITS) * len(names)

    def example(split: str, index: int) -> Example:
        turn, name = index // len(names), names[index % len(names)]
        size, material, x, y = _LOOKS[orders[name][turn * len(SPLITS) + SPLITS.index(split)]]
        colour, shape = name.split()
        image = ObjectImage(domain, painting.Figure(size, colour, material, shape, (x, y)))
        return Example(image, (prompt(template, name),), (Label(name),))

    for split in (split for split in SPLITS if not 0 <= sizes[split] <= most):
        raise UserError(f"Set data.scenes.{split} to a number from 0 to {most}.")
    train, val, test = ([example(s, index) for index in range(sizes[s])] for s in SPLITS)
    return Task(domain, train, val, test, origin=Origin(template=template), kind=CLASSIFICATION)

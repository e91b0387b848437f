"""Which of VQACL's five groups of COCO categories a question is about."""

import re
from collections.abc import Callable
from pathlib import Path, PurePath

from comem_jax.data.examples import Answers, ImageSource
from comem_jax.data.files.text_files import read_json
from comem_jax.data.formats.json_records import each_record
from comem_jax.data.protocols.assembly import Download
from comem_jax.data.reading import refusal

# A question's group; 0 if its category is in none, and None if it has no category.
Finder = Callable[[ImageSource, str, Answers], int | None]

# The authors' groups cover 0 to 79, while their map has COCO's own ids, which run to 90.
GROUPS = {
    1: (1, 2, 6, 15, 18, 31, 36, 42, 48, 49, 55, 58, 59, 64, 70, 73),
    2: (9, 12, 13, 19, 22, 23, 24, 28, 32, 41, 47, 50, 53, 54, 77, 78),
    3: (0, 3, 4, 5, 8, 14, 20, 25, 34, 39, 60, 65, 67, 68, 71, 79),
    4: (10, 16, 26, 29, 35, 38, 40, 43, 44, 57, 61, 66, 69, 72, 75, 76),
    5: (7, 11, 17, 21, 27, 30, 33, 37, 45, 46, 51, 52, 56, 62, 63, 74),
}
_GROUP_OF = {category: group for group, categories in GROUPS.items() for category in categories}

# In the order of COCO's ids, with "-" for an unused one. Synonyms, after "|", are model-labelled.
_COCO = """person|people|man|men|woman|women|boy|girl|child|children, bicycle|bike, car, motorcycle,
    airplane|plane, bus, train, truck, boat, traffic light, fire hydrant|hydrant, -, stop sign,
    parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, -,
    backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball|ball,
    kite, baseball bat|bat, baseball glove, skateboard, surfboard, tennis racket|racket, bottle, -,
    wine glass, cup, fork, knife|knives, spoon, bowl, banana, apple, sandwich, orange, broccoli,
    carrot, hot dog, pizza, donut, cake, chair, couch|sofa, potted plant, bed, -,
    dining table|table, -, -, toilet, -, tv|television, laptop, mouse, remote, keyboard,
    cell phone|phone, microwave, oven, toaster, sink, refrigerator|fridge, -, book, clock, vase,
    scissors, teddy bear, hair drier, toothbrush"""
_CATEGORY_OF = {
    name: category
    for category, names in enumerate(_COCO.split(","), start=1)
    for name in names.strip(" \n-").split("|")
    if name
}
_NAME = re.compile(rf"\b({'|'.join(_CATEGORY_OF)})(?:e?s)?\b")


def finder(download: Download) -> Finder:
    """By the authors' map; or else by COCO's instances; or else by the question's own words."""
    encoding = download.options.encoding
    if maps := download.named(r"ImgId_cate_map\.json"):
        categories = _listed(maps[0], encoding)
        download.use(maps[0])
        download.note(f"Object categories are from {maps[0]}.")
    elif instances := download.named(r"instances_.*\.json"):
        categories = {k: v for path in instances for k, v in _largest(path, encoding).items()}
        download.use(*instances)
        names = ", ".join(path.name for path in instances)
        download.note(f"An image's object category is that of its largest object in {names}.")
    else:
        download.note(
            "There is no ImgId_cate_map.json or instances_*.json, so a question's object category "
            "is the first of COCO's that it or its answers name."
        )
        return lambda _, question, answers: _group(_named(question, answers))
    return lambda image, *_: _group(categories.get(_image_id(image.name)))


def _group(category: int | None) -> int | None:
    return None if category is None else _GROUP_OF.get(category, 0)


def _image_id(name: str) -> str:
    """COCO's ids are the same in every edition, and its file names are not."""
    return PurePath(name).stem.rpartition("_")[2].lstrip("0")


def _listed(path: Path, encoding: str) -> dict[str, int]:
    document, fix = read_json(path, encoding), 'Write it as {"COCO_val2014_000000000042": 18}.'
    if not isinstance(document, dict):
        raise refusal(path, "", f"does not map images to categories. {fix}")
    for name, category in document.items():
        if type(category) is not int:
            raise refusal(path, ascii(name), f"its category is not a whole number. {fix}")
    return {_image_id(name): category for name, category in document.items()}


def _largest(path: Path, encoding: str) -> dict[str, int]:
    objects = each_record(
        read_json(path, encoding),
        "annotations",
        path,
        lambda o, _: (float(o.get("area", 0)), str(o["image_id"]), int(o["category_id"])),
    )
    return {_image_id(image): category for _, image, category in sorted(objects)}


def _named(question: str, answers: Answers) -> int | None:
    # As an answer, "orange" is nearly always the colour.
    given = (answer for answer in answers.given if answer.lower() != "orange")
    match = _NAME.search(", ".join([question, *given]).lower())
    return _CATEGORY_OF[match[1]] if match else None

"""Writes small copies of the benchmarks, in their own layouts."""

from comem_jax.data.streams.sources import Stream
from comem_jax.presets.retrieval import get_config
from tests.data.writers import picture, put

KINDS = [  # question type, answer type, the rest of the question, answer
    ("what is the", "other", "dog holding", "Frisbee"),
    ("is the", "yes/no", "bus moving", "yes"),
    ("how many", "number", "cats are there", "2"),
    ("what color is the", "other", "train", "red"),
]
CATEGORIES = (1, 9, 3, 10, 7, 88)  # one of each group, and one of none


def stream_at(root, learned=None, **settings):
    config = get_config()
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    config.data.update_from_flattened_dict(settings | {"root": str(root)})
    return Stream(config.data, learned)


def tasks_at(root, **settings):
    stream = stream_at(root, **settings)
    return {name: stream.read(name) for name in stream.names}


def notes_of(tasks):
    return "\n".join(note for task in tasks.values() for note in task.origin.notes)


def texts(examples):
    return [text for example in examples for text in example.texts]


def pairs(examples):
    return [pair for example in examples for pair in example.pairs]


def construct_vl(root, files, below="data"):
    """`files` maps a path such as "Relation/vg/spatial" to (image number, POS, NEG)."""
    for file, records in files.items():
        rows = [[f"VG_100K/{n}.jpg", {"POS": [pos], "NEG": [neg]}] for n, pos, neg in records]
        put(root / below / f"{file}.json", rows)
        for number, *_ in records:
            put(root / f"VG_100K/{number}.jpg", picture(number))
    return root


def questions(numbers):
    for number in numbers:
        for index, (kind, answer_kind, rest, answer) in enumerate(KINDS):
            yield {
                "image_id": number,
                "question_id": number * 10 + index,
                "question": f" {kind.capitalize()} {rest}?",
                "question_type": kind,
                "answer_type": answer_kind,
                "answers": [{"answer": answer, "answer_id": n} for n in range(10)],
            }


def coco_image(root, subset, number):
    return put(root / subset / f"COCO_{subset}_{number:012}.jpg", picture(number)).stem


def vqa(root, subset, numbers, tdiuc=False):
    records = list(questions(numbers))
    asked = [{k: r[k] for k in ("image_id", "question_id", "question")} for r in records]
    types = ("object_recognition", "object_presence", "counting", "color")
    for record in records:
        del record["question"]
        if tdiuc:
            del record["answer_type"], record["answers"][1:]
            record["question_type"] = types[record["question_id"] % 10]
    for number in numbers:
        coco_image(root, subset, number)
    first, second = ("Questions/", "Annotations/") if tdiuc else ("v2_", "v2_")
    put(root / f"{first}OpenEnded_mscoco_{subset}_questions.json", {"questions": asked})
    return put(root / f"{second}mscoco_{subset}_annotations.json", {"annotations": records})


def category_map(root, numbers):
    categories = {f"COCO_train2014_{n:012}": CATEGORIES[n % 6] for n in numbers}
    return put(root / "ImgId_cate_map.json", categories)


def partitions(root, splits):
    """Counting questions go in the file for "causal", which only the file's name can explain."""
    for split, numbers in splits.items():
        for index, skill in enumerate(("recognition", "judge", "causal", "color")):
            records = [r for r in questions(numbers) if r["question_id"] % 10 == index]
            for record in records:
                number, record["sent"] = record.pop("image_id"), record.pop("question")
                subset = "train2014" if split == "train" and number % 3 else "val2014"
                record["img_id"] = coco_image(root / "COCO/images", subset, number)
            put(root / f"vqa/Partition_Q/karpathy_{split}_q_{skill}.json", records)
    return root


def clove(root, stage, split, numbers, shape=list, source="vg", folder="vg"):
    records = [
        {
            "question": f"What is number {number}?",
            "question_id": f"g{number}",
            "answer": "A cup",
            "answers": ["A cup"] * 10,
            "image_id": str(number),
            "image_source": source,
            "stage": stage,
            "raw_question_type": {"structural": "query"},
        }
        for number in numbers
    ]
    for number in numbers:
        put(root / folder / f"{number}.jpg", picture(number))
    return put(root / f"json/fcl_mmf_{stage}_{split}.json", shape(records))

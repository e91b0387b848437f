"""An export's `README.md`: what the model is, how it scored, and how to load it.

A card is made to be published, so it holds no path and no example, and a name in it stays text.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from comem_jax.backbones import hub_name
from comem_jax.common.display import printable
from comem_jax.model import Predictor
from comem_jax.model.calibration import MATCH_PRIOR

Format = Literal["transformers", "onnx"]
Results = Mapping[str, Any]  # as in `results.json`

HUBS_LEFT_OUT = (
    "If the run discounted hubs, its retrieval scores include that, and this folder does not."
)
_LONGEST_NAME = 80
_LOADING = {
    "transformers": """\
With sentence-transformers 5.4 or later:

```python
from PIL import Image
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(".")
images = model.encode([Image.open("photo.jpg").convert("RGB")])
texts = model.encode(["red suede boots", "a map"])
cosines = images @ texts.T
```

With transformers:

```python
from PIL import Image
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained(".")
processor = AutoProcessor.from_pretrained(".")
photo = Image.open("photo.jpg").convert("RGB")
outputs = model(**processor(text=["red suede boots", "a map"], images=[photo], return_tensors="pt"))
cosines = (outputs.image_embeds @ outputs.text_embeds.T).detach().numpy()
```""",
    "onnx": """\
With ONNX Runtime. transformers only prepares the inputs here, and needs no PyTorch for that.

```python
from onnxruntime import InferenceSession
from PIL import Image
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(".")
photo = Image.open("photo.jpg").convert("RGB")
inputs = processor(text=["red suede boots", "a map"], images=[photo], return_tensors="np")

vision, text = (InferenceSession(f"onnx/{tower}_model.onnx") for tower in ("vision", "text"))
[images] = vision.run(["embedding"], {"pixel_values": inputs["pixel_values"]})
[texts] = text.run(["embedding"], {"input_ids": inputs["input_ids"]})
cosines = images @ texts.T
```""",
}


@dataclass(frozen=True)
class Facts:
    """What a card says beside the run's results.

    Attributes:
        base_model: the backbone's name on Hugging Face; None if it came from anywhere else.
        limits: the exporter's own sentences, such as on what its format leaves out. They are
            Markdown, so no text of a user's belongs in them.
    """

    base_model: str | None
    model_type: str
    width: int
    image_size: int
    context: int
    fingerprint: str
    limits: Sequence[str] = ()

    @classmethod
    def of(cls, predictor: Predictor, limits: Sequence[str] = ()) -> Self:
        backbone = predictor.encoder.backbone
        return cls(
            base_model=hub_name(backbone.name),
            model_type=backbone.config.model_type,
            width=backbone.shape.embedding_width,
            image_size=backbone.shape.image_size,
            context=backbone.shape.context,
            fingerprint=predictor.fingerprint,
            limits=limits,
        )


def model_card(results: Results, facts: Facts, format: Format = "transformers") -> str:
    """The card as Markdown, with the metadata that Hugging Face reads."""
    parts = [
        _metadata(facts, format),
        *_introduction(results, facts),
        "## How to load it",
        "Run this in the model's folder, with a `photo.jpg` of your own.",
        _LOADING[format],
        *_scores(results),
        *_verdicts(results),
        "## Limits",
        "\n".join(f"- {limit}" for limit in (*facts.limits, *_limits(facts))),
    ]
    return "\n\n".join(parts) + "\n"


def _metadata(facts: Facts, format: Format) -> str:
    tags = ["comem-jax", "continual-learning", facts.model_type]
    fields: dict[str, Any] = {"library_name": format}
    fields["pipeline_tag"] = "zero-shot-image-classification"
    fields["tags"] = tags + ["sentence-transformers"] * (format == "transformers")
    if facts.base_model:
        fields["base_model"] = facts.base_model
    # JSON is YAML, with every string quoted.
    return "\n".join(["---", *(f"{key}: {json.dumps(v)}" for key, v in fields.items()), "---"])


def _introduction(results: Results, facts: Facts) -> Iterator[str]:
    family = {"clip": "CLIP", "siglip": "SigLIP"}[facts.model_type]
    yield f"# A {family} model from comem-jax"
    yield f"It embeds images and texts as unit vectors of {facts.width} numbers, in one space."
    rows = [
        ["Base model", _code(facts.base_model) if facts.base_model else "a local checkpoint"],
        ["Method", _name(results["method"])],
        ["Learned, in order", ", ".join(map(_name, results["stages"])) or "nothing yet"],
        ["Fingerprint", _code(facts.fingerprint)],
    ]
    if ledger := results.get("privacy"):
        rows.append(["Differential privacy", f"ε {ledger['epsilon']:.3g}, δ {ledger['delta']:g}"])
    yield _table(["Fact", "Value"], rows)


def _scores(results: Results) -> Iterator[str]:
    newest = [results["zero_shot"], *results["scores"]][-1]
    columns = (results[key] for key in ("tasks", "kinds", "metrics", "zero_shot"))
    rows = [
        [_name(task), _name(kind), _name(metric), _number(first), _number(now)]
        for task, kind, metric, first, now in zip(*columns, newest, strict=True)
    ]
    for each in results["watched"]:
        first, now = each["zero_shot"], [each["zero_shot"], *each["scores"]][-1]
        rows.append([_name(each["name"]), "only watched", "", _number(first), _number(now)])
    if rows:
        yield "## Scores"
        yield (
            f"These are percentages on the {_name(results['split'])} split of each task in the "
            "run, learned yet or not. mR is the mean recall at 1, 5 and 10, from images to texts "
            "and back. A score is n/a where it was not measured, as when the data had gone."
        )
        yield _table(["Task", "Kind", "Metric", "Base model", "This model"], rows)


def _verdicts(results: Results) -> Iterator[str]:
    if verdicts := [verdict for verdict in results["verdicts"] if verdict]:
        yield "## Verdicts"
        yield "Each update was compared with the model before it, on held-out data."
        header = ["Update", "Verdict", "Change on its task (95% interval)", "Worse on", "Kept"]
        yield _table(header, map(_verdict_row, verdicts))


def _verdict_row(verdict: Mapping[str, Any]) -> list[str]:
    sets = verdict["sets"]
    changes = [_change(each) for each in sets if each["role"] == "new" and each["images"]]
    return [
        _name(verdict["stage"]),
        "too little data to tell" if verdict["too_little_data"] else verdict["verdict"],
        ", ".join(changes) or "n/a",
        ", ".join(_name(each["name"]) for each in sets if each["verdict"] == "worse") or "none",
        f"{verdict['kept']:.0%}",
    ]


def _change(compared: Mapping[str, Any]) -> str:
    low, high = compared["low"], compared["high"]
    return f"{compared['change']:+.2f}" + ("" if low is None else f" ({low:+.2f} to {high:+.2f})")


def _limits(facts: Facts) -> list[str]:
    return [
        "The scores are those of the run itself, on its own data. On anything else, this model "
        "may do worse than its base model.",
        "Its embeddings are comparable only with those of a model with the same fingerprint.",
        f"A text is lower-cased, and cut or padded to {facts.context} tokens. An image is seen at "
        f"{facts.image_size} by {facts.image_size} pixels.",
        "Turn an image by its EXIF tag, and flatten any transparency, before you pass it in.",
        f"If it has learned retrieval, its logits assume that {MATCH_PRIOR:.0%} of pairs match.",
        "The weights may reveal something of the data that they learned from.",
        "It keeps the biases of its base model, whose licence still applies.",
    ]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _number(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.2f}"


def _name(text: str) -> str:
    """A name that a user chose. Of one that may be a path, only the last part is shown."""
    *folders, last = re.split(r"[/\\]", text.rstrip("/\\"))
    shown = ("…" if folders else "") + last
    return _code(shown if len(shown) <= _LONGEST_NAME else shown[:_LONGEST_NAME] + "…")


def _code(text: str) -> str:
    """A code span, in which nothing is markup, less what could end the span or a table's cell."""
    escaped = re.sub(r"[`|<>]", lambda found: f"\\x{ord(found[0]):x}", printable(text))
    return f"`{escaped or ' '}`"

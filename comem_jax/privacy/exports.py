"""Audits an export alone, as someone could who has only that and the pretrained model."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax.backbones import Backbone, load_backbone
from comem_jax.common.errors import UserError
from comem_jax.common.files import read_json
from comem_jax.config.loading import load_config
from comem_jax.data.examples import Example
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.features import Encoder
from comem_jax.model import Model, Predictor
from comem_jax.model.classes import Classes
from comem_jax.privacy import weights
from comem_jax.privacy.auditing import given_sides
from comem_jax.privacy.candidates import Candidates
from comem_jax.privacy.findings import Tested, findings
from comem_jax.runs.run import Run
from comem_jax.serving.onnx.exporting import require_onnx

logger = logging.getLogger(__name__)


def is_export(folder: Path) -> bool:
    files = ("model.safetensors", "onnx/vision_model.onnx")
    return any((folder / name).is_file() for name in files)


def audit_export(
    folder: Path, trained: Path | None, unseen: Path | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """What `auditing.audit` gives. An export has no memory, so those figures are None."""
    if not (trained and unseen):
        raise UserError("An export does not know its data. Give both --trained and --unseen.")
    base = overrides.get("backbone") or _base_model(folder)
    # No task would own the candidates' features in the cache, so `forget` could not remove them.
    config = load_config("retrieval", {"cache_gb": 0, **overrides, "backbone": base})
    run = Run(config, load_backbone(base), None)  # type: ignore[arg-type]
    sides = given_sides(run, trained, unseen)
    if (folder / "onnx").is_dir():
        candidates = Candidates(*sides, run.pretrained, run.pretrained)
        scores = weights.output_scores(_Onnx(folder, run.backbone), candidates)
        logger.warning(
            "The ONNX files are run, and not opened. They hold the heads and any classifier whole, "
            "so the audit of their workdir, which opens those, may find more."
        )
    else:
        predictor = _loaded(folder, run)
        candidates = Candidates(*sides, predictor, run.pretrained)
        scores = weights.weight_scores(predictor, candidates)
    tested = Tested(trained.name, candidates.trained, {"memory": {}, "weights": scores})
    return findings([tested], False, ["memory"])


def _base_model(folder: Path) -> str:
    card = (folder / "README.md").read_text("utf-8") if (folder / "README.md").is_file() else ""
    if not (named := re.search(r'(?m)^base_model: "?([\w./-]+)"?$', card)):
        raise UserError(
            f"The card in {folder} names no base model. Give the one that the run began with, as "
            "--config.backbone=NAME."
        )
    return named[1]


def _loaded(folder: Path, run: Run) -> Predictor:
    tuned, encoder = load_backbone(str(folder)), run.encoder
    if tuned.shape != run.backbone.shape:
        raise UserError(f"{folder} was not made from {run.backbone.name}. Set --config.backbone.")
    if tuned.fingerprints["trunks"] != run.backbone.fingerprints["trunks"]:
        encoder = Encoder(replace(tuned, compute=run.backbone.compute), run.cache)
    held = read_json(folder / "classes.json")
    prompts = held["prompts"] if held.get("classifier") == "heads" else {}
    classes = Classes(prompts, scale=held.get("logit_scale") or 0.0)
    return Predictor(Model(tuned.model.heads, classes=classes), encoder)


class _Onnx:
    """A `weights.Served` model that ONNX Runtime runs."""

    def __init__(self, folder: Path, backbone: Backbone) -> None:
        require_onnx()
        self._graphs, self._backbone = folder / "onnx", backbone
        labels = folder / "labels.json"
        self._labels = json.loads(labels.read_bytes()) if labels.exists() else {}

    def embeddings(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        both = [(image["embedding"], text["embedding"]) for image, text in self._towers(examples)]
        images, texts = map(np.concatenate, zip(*both, strict=True))
        return images, texts

    def probabilities(self, kind: str, examples: Sequence[Example]) -> weights.Probabilities | None:
        from comem_jax.serving.onnx.graph import Session

        def by_pair() -> Iterator[np.ndarray]:
            head = Session(self._graphs / f"{kind}.onnx")
            for image, text in self._towers(examples):
                each = {
                    name: rows.repeat(len(text["embedding"]), 0) for name, rows in image.items()
                }
                yield from head(each | text)["probabilities"]

        return (
            weights.Probabilities(self._labels[kind], by_pair()) if kind in self._labels else None
        )

    def _towers(self, examples: Sequence[Example]) -> Iterator[tuple[dict, dict]]:
        """Yields the outputs for each example's image, and for its texts."""
        from comem_jax.serving.onnx.graph import Session
        from comem_jax.serving.onnx.samples import tower_inputs

        vision, text = (Session(self._graphs / f"{name}_model.onnx") for name in ("vision", "text"))
        for example in examples:
            image = decode_bytes(read_image_bytes(example.image), example.image)
            inputs = tower_inputs(self._backbone, [image], example.texts)
            yield vision(inputs), text(inputs)

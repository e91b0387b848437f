"""Writes a run's model as a folder that transformers and sentence-transformers load."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from comem_jax.backbones import export_model
from comem_jax.common.errors import UserError
from comem_jax.common.files import new_folder
from comem_jax.common.trees import named_leaves
from comem_jax.devices import hosts
from comem_jax.model import Model, Predictor
from comem_jax.model.calibration import fit_scale_and_bias
from comem_jax.serving.model_card import HUBS_LEFT_OUT, Facts, Results, model_card

logger = logging.getLogger(__name__)


@hosts.from_lead
def export(
    predictor: Predictor, cosines: Sequence[np.ndarray], results: Results, folder: str | os.PathLike
) -> None:
    """Writes the weights, a logit scale refitted to the tasks' `cosines`, and a model card."""
    model, backbone, tunable = (
        predictor.model,
        predictor.encoder.backbone,
        predictor.encoder.tunable,
    )
    if named_leaves(model.heads).keys() != named_leaves(backbone.model.heads).keys():
        raise UserError(
            "This run's method has added layers to the heads, and transformers has no place for "
            "them. Serve it from its workdir, with `Learner.load`."
        )
    classes = model.classes
    scale, bias = fit_scale_and_bias(cosines) or (backbone.logit_scale, backbone.logit_bias)
    if tunable and model.trunks:
        merged = tunable.tuning.merged(model.trunks, tunable.frozen, model.heads)
        backbone = replace(backbone, model=merged)
    with new_folder(folder) as staging:
        export_model(backbone, model.heads, scale, bias, staging)
        card = model_card(results, Facts.of(predictor, [*_left_out(model)]))
        (staging / "README.md").write_text(card, encoding="utf-8")
        if classes.prompts:
            held = {"classifier": "not included" if classes.classifier else "heads"}
            content = held | {"logit_scale": classes.scale or None, "prompts": classes.prompts}
            (staging / "classes.json").write_text(json.dumps(content, indent=2))
    if classes.classifier:
        logger.warning(
            "transformers has no place for the classifier, so the export has not learned your "
            "classes. Keep the workdir, export CoMem's classifier with --format onnx, or learn "
            "with classes.classifier=heads."
        )
    elif classes.prompts:
        logger.info("The exported heads have learned your classes. classes.json has their prompts.")
    if kinds := " and ".join(model.labels):
        logger.warning(
            "transformers has no place for the %s head, so the export gives embeddings only. "
            "Export with --format onnx to keep it, or serve it from the workdir.",
            kinds,
        )


def _left_out(model: Model) -> Iterator[str]:
    """Tells the card's reader which scores this folder alone cannot give."""
    if model.classes.classifier:
        yield "The classifier is not in this folder, and the classification scores depend on it."
    if model.labels:
        yield (
            "The task heads are not in this folder, and the scores of matching, VQA and "
            "segmentation depend on them."
        )
    yield HUBS_LEFT_OUT

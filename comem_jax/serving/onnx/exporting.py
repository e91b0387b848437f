"""The way in to the ONNX export, which says so if the extra is missing."""

import os
from importlib.util import find_spec

from comem_jax.common.errors import UserError
from comem_jax.common.files import new_folder
from comem_jax.devices import hosts
from comem_jax.model import Predictor
from comem_jax.serving.model_card import HUBS_LEFT_OUT, Facts, Results, model_card

_INT8 = "The towers are quantised to eight bits, and the scores are those of the float model."


@hosts.from_lead
def export_onnx(
    predictor: Predictor, results: Results, folder: str | os.PathLike, int8: bool
) -> dict[str, float]:
    """Writes `folder` whole or not at all, and returns how well it agrees with the model."""
    require_onnx()
    from comem_jax.serving.onnx.writing import write_onnx

    with new_folder(folder) as staging:
        limits = [HUBS_LEFT_OUT, *[_INT8] * int8]
        card = model_card(results, Facts.of(predictor, limits), "onnx")
        (staging / "README.md").write_text(card, encoding="utf-8")
        return write_onnx(predictor, staging, int8)


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxruntime") if not find_spec(name)]:
        raise UserError(
            f"The ONNX format needs {' and '.join(missing)}. Install the extra with: "
            "pip install 'comem-jax[onnx]'"
        )

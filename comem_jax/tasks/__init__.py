"""The kinds of task. A new one is a file here and a line in `KINDS`."""

from comem_jax.model.model import Model, Predictor
from comem_jax.tasks.base import Kind, Scores
from comem_jax.tasks.matching import Matching
from comem_jax.tasks.retrieval import Retrieval
from comem_jax.tasks.vqa import Vqa

KINDS: dict[str, Kind] = {kind.name: kind for kind in (Retrieval(), Matching(), Vqa())}

__all__ = ["KINDS", "Kind", "Matching", "Model", "Predictor", "Scores", "Vqa"]

"""The model that is served, and what predicts with it. Nothing here trains."""

from comem_jax.model.model import Model, Params
from comem_jax.model.predictor import Predictor

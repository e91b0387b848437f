"""CoMem in JAX: continual adaptation of CLIP and SigLIP with a concept-graph memory.

The names below are the public API. Everything in the subpackages may change.
"""

from comem_jax.common.errors import UserError
from comem_jax.config.loading import load_config
from comem_jax.learner import Learner
from comem_jax.runs.checking import check_data

__all__ = ["Learner", "UserError", "check_data", "load_config"]

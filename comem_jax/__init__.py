"""CoMem in JAX: continual adaptation of CLIP and SigLIP with a concept-graph memory.

The names below are the public API. Everything in the subpackages may change.
"""

from comem_jax.checking import check_data
from comem_jax.config import load_config
from comem_jax.learner import Learner
from comem_jax.types import UserError

__all__ = ["Learner", "UserError", "check_data", "load_config"]

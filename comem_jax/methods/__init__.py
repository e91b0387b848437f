"""The continual learning methods. A new one is a file here and a line in `METHODS`."""

from comem_jax.methods.base import Method
from comem_jax.methods.comem import CoMem
from comem_jax.methods.finetune import Finetune
from comem_jax.methods.joint import Joint

METHODS: dict[str, type[Method]] = {"comem": CoMem, "finetune": Finetune, "joint": Joint}

__all__ = ["METHODS", "Method"]

"""Sequential fine-tuning: the lower bound, which does nothing against forgetting."""

from comem_jax.methods.base import Method


class Finetune(Method):
    """Trains on each task in turn with the task's loss alone."""

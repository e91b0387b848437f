"""The two methods that bound the others: one does nothing against forgetting, and one keeps all."""

from comem_jax.methods.base import Method


class Finetune(Method):
    """Trains on each task in turn, with the task's loss alone."""


class Joint(Method):
    """Trains on all tasks together, drawing each batch from one of them."""

    all_at_once = True

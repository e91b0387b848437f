"""Joint training: what could be had if all the data could be kept."""

from comem_jax.methods.base import Method


class Joint(Method):
    """Trains on all tasks together, drawing each batch from one of them."""

    all_at_once = True

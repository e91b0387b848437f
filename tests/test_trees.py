import jax
import numpy as np
import optax
import pytest
from flax import nnx

from comem_jax.common.trees import filled_like, named_arrays

A, B = np.zeros(2), np.ones(2)


@pytest.mark.parametrize(
    "tree",
    [
        {"experts": [A, B]},
        {"experts": (A, [B, A + 2])},
        {"layers": {0: A, 1: B}},
        {"value": {"a": A}, "a": B},
        nnx.List([nnx.Param(A), nnx.Param(B)]),
        jax.tree.map(
            np.asarray, optax.adamw(1).update([A, B], optax.adamw(1).init([A, B]), [A, B])
        ),
    ],
    ids=range(6),
)
def test_every_leaf_comes_back_as_itself(tree):
    restored = filled_like(jax.tree.map(np.zeros_like, tree), named_arrays(tree))
    np.testing.assert_equal(jax.tree.leaves(restored), jax.tree.leaves(tree))


def test_adams_names_do_not_depend_on_its_place_in_a_chain():
    for optimizer in (optax.scale_by_adam(), optax.chain(optax.clip(1), optax.adamw(1))):
        names = named_arrays({"student": optimizer.init({"w": A})})
        assert set(names) == {"student.count", "student.mu.w", "student.nu.w"}


def test_two_leaves_never_share_a_name():
    with pytest.raises(ValueError, match=r"stored as a\.b"):
        named_arrays({"a.b": A, "a": {"b": B}})

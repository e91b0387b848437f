"""What trains below the cut, and the step that trains it."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from comem_jax import UserError, load_config
from comem_jax.backbones import Compute, Tuning
from comem_jax.backbones.tuning import lora_rank_within
from comem_jax.common.trees import filled_like, named_arrays
from comem_jax.devices.mesh import data_mesh, weight_layouts
from comem_jax.features import PairBatch
from comem_jax.model import Model
from comem_jax.training import workspace
from comem_jax.training.step import Batch
from tests.backbones.models import SMALL, plain_features, random_case, relative_error, trunks_of
from tests.support import slow
from tests.training.trainers import bare_trainer

CONFIG = load_config(overrides={"trunk.learning_rate": 1e-3, "train.logit_scale": 10})
ONE_DEVICE = data_mesh(jax.devices()[:1])


def start(kind, shape=SMALL, **settings):
    model, rules, pairs = random_case(kind, shape)
    tuning = Tuning(rules, **settings)
    trunks, frozen = tuning.split(model, np.random.default_rng(0))
    state = bare_trainer(CONFIG, ONE_DEVICE).initial_state(
        Model(model.heads, trunks).params, Model(model.heads)
    )
    return tuning, jax.tree.map(jnp.array, state), frozen, pairs


def step_and_batch(tuning, inputs):
    pairs = PairBatch(None, None, np.arange(4), np.ones(4, bool), inputs=inputs)
    return bare_trainer(CONFIG, ONE_DEVICE, tuning).step, Batch(pairs, None, {}, 1.0)


@pytest.mark.parametrize("blocks", [None, 1, 2, 99])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_merging_undoes_splitting(blocks, lora_rank):
    tuning, state, frozen, _ = start("clip", blocks=blocks, lora_rank=lora_rank)
    restored = filled_like(state.params["trunks"], named_arrays(state.params["trunks"]))
    merged = tuning.merged(restored, frozen, state.params["student"])
    np.testing.assert_equal(named_arrays(merged), named_arrays(random_case("clip")[0]))


@pytest.mark.parametrize(
    ("kind", "blocks", "lora_rank"), [slow("siglip", None, 0), slow("clip", 2, 0), ("siglip", 1, 2)]
)
def test_training_changes_only_what_it_should_and_merges_exactly(kind, blocks, lora_rank):
    tuning, first, frozen, pairs = start(kind, blocks=blocks, lora_rank=lora_rank)
    (step, batch), state, losses = step_and_batch(tuning, pairs), first, []
    for _ in range(5):
        state, metrics = step(state, frozen, batch, "retrieval")
        losses.append(metrics["loss/task"])
    assert losses[-1] < losses[0]
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first.params))

    merged = trunks_of(tuning.merged(state.params["trunks"], frozen, state.params["student"]))
    before = named_arrays(trunks_of(random_case(kind)[0]))
    for name, after in named_arrays(merged).items():
        changed = after != before[name]
        is_adapted = "self_attn" in name and name.endswith("kernel")
        if lora_rank and not is_adapted:
            assert not changed.any(), name
        elif name.endswith("k_proj.bias"):  # it shifts all logits alike, and so has no gradient
            assert not changed[: -(blocks or len(changed))].any(), name
        elif blocks and "encoder" in name:
            assert not changed[:-blocks].any() and all(map(np.any, changed[-blocks:])), name
        else:
            is_stem = "embeddings" in name or "pre_layernorm" in name
            assert changed.any() == (blocks is None or not is_stem), name

    trained = jax.jit(Tuning.features, static_argnums=0)(
        tuning, state.params["trunks"], frozen, pairs
    )
    plain = jax.jit(plain_features, static_argnums=1)(merged, tuning.rules, pairs)
    assert relative_error(trained, plain) < 1e-5


@pytest.mark.slow
def test_a_recycled_workspace_keeps_its_memory_and_changes_no_result(monkeypatch):
    def first_step(recycles):
        monkeypatch.setattr(workspace, "pays_off", lambda mesh: recycles)
        tuning, state, frozen, pairs = start("siglip")
        step, batch = step_and_batch(tuning, pairs)

        def again(state):
            return step(state, frozen, batch, "retrieval")

        return again, again(jax.device_put(state, weight_layouts(state, ONE_DEVICE)))[0]

    def places(state):
        return {array.unsafe_buffer_pointer() for array in state.workspace}

    monkeypatch.setattr(workspace, "LARGE", 256)
    (plain, expected), (recycling, state) = first_step(False), first_step(True)
    state = state._replace(workspace=[(x * np.nan).astype(x.dtype) for x in state.workspace])
    before, (state, metrics) = places(state), recycling(state)
    assert before and places(state) == before
    found, wanted = jax.tree.map(float, (metrics, plain(expected)[1]))
    assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_cached_states_stand_in_for_the_lower_part(kind):
    tuning, state, frozen, pairs = start(kind, blocks=1)
    cached = pairs._replace(
        images=jax.jit(tuning.image_states)(frozen, pairs.images),
        text_states=jax.jit(tuning.text_states)(frozen, pairs.tokens),
    )
    features, trunks = jax.jit(Tuning.features, static_argnums=0), state.params["trunks"]
    from_cache = features(tuning, trunks, frozen._replace(lower={}), cached)
    assert relative_error(from_cache, features(tuning, trunks, frozen, pairs)) < 1e-5


@pytest.mark.parametrize("blocks", [None, 1, 99])
def test_the_lora_rank_fills_a_budget(blocks):
    def parameters(rank):
        state = start("siglip", blocks=blocks, lora_rank=rank)[1]
        return sum(leaf.size for leaf in jax.tree.leaves(state.params["trunks"]))

    rank = lora_rank_within(2000, SMALL, blocks)
    assert parameters(rank) <= 2000 < parameters(rank + 1)


def test_impossible_settings_are_refused():
    with pytest.raises(UserError, match="0 blocks"):
        start("siglip", blocks=0)
    with pytest.raises(UserError, match="rank of -1"):
        start("siglip", lora_rank=-1)
    with pytest.raises(UserError, match="over the budget of 10"):
        lora_rank_within(10, SMALL)


@pytest.mark.parametrize(("target", "platform"), [("cuda", "gpu"), ("tpu", "tpu")])
def test_the_step_lowers_for_an_accelerator_without_one(target, platform, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(workspace, "pays_off", lambda mesh: False)
    compute = Compute.for_device(SimpleNamespace(platform=platform, compute_capability="9.0"))
    odd_lengths = replace(SMALL, image_size=8)
    tuning, state, frozen, pairs = start("clip", odd_lengths, compute=compute)
    step, batch = step_and_batch(tuning, pairs)
    traced = step.trace(state, frozen, batch, "retrieval")
    program = traced.lower(lowering_platforms=(target,)).as_text()
    assert "bf16" in program
    assert ("CustomSPMDPartitioning" in program or "cudnn" in program) == (target == "cuda")

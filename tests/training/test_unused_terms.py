"""A term whose weight is 0 costs nothing in the step, and nor do its statistics."""

import copy

import jax
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

from comem_jax.methods.comem.settings import TERMS
from tests.support import quick_config, read_stream
from tests.training.trainers import ALL_TERMS, make_trainer

STATISTICS = {
    "distillation": {"gate/replay_pass", "replay/filtered"},
    "generator": {"replay/mmd"},
    "hull": {"replay/hull_distance", "replay/hull_distance_90", "replay/on_manifold"},
}
REPLAYED = [name for name in TERMS if name != "outputs"]  # that one needs a task head


def stepper(tiny, stream, config):
    """Gives what the step logs and computes, once some settings are 0. It compiles nothing."""
    stage = make_trainer(tiny, config).stage(read_stream(stream)[0])
    batch, kind, *_ = next(stage._batches())

    def traced(*zeroed):
        changed = copy.deepcopy(config)
        changed.update_from_flattened_dict(dict.fromkeys(zeroed, 0.0))
        step = make_trainer(tiny, changed).trainer._compile_step(None)
        found = step.trace(stage.state, None, batch, kind)
        jaxpr = found.jaxpr.jaxpr
        live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return set(found.out_info[1]), list(primitives(live))

    return traced


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.fixture(scope="module")
def comem(tiny, stream):
    return stepper(tiny, stream, quick_config(**ALL_TERMS))


@pytest.fixture(scope="module")
def everything(comem):
    return comem()


@pytest.mark.parametrize("name", REPLAYED)
def test_a_term_goes_with_its_products_and_its_statistics(comem, everything, name):
    logged, work = comem(f"loss.{name}")
    assert everything[0] - logged == {f"loss/{name}", *STATISTICS.get(name, ())}
    assert work.count("dot_general") < everything[1].count("dot_general")
    assert ("scan" in work) == (name != "hull")  # its solver


def test_with_no_terms_the_step_has_only_the_products_of_fine_tuning(tiny, stream, comem):
    _, work = comem(*(f"loss.{name}" for name in TERMS))
    _, plain = stepper(tiny, stream, quick_config(method="finetune"))()
    assert work.count("dot_general") == plain.count("dot_general")
    assert not {"scan", "sort", "top_k", "random_bits"} & set(work)


@pytest.mark.parametrize(
    ("key", "primitive"), [("replay.relation_kernel", "sort"), ("loss.feature_weight", "square")]
)
def test_a_weight_within_a_term_takes_its_part_along(comem, everything, key, primitive):
    assert comem(key)[1].count(primitive) < everything[1].count(primitive)


def test_a_rivals_term_goes_too(tiny, stream):
    traced = stepper(tiny, stream, quick_config(method="lwf"))
    (logged, work), (without, less) = traced(), traced("rivals.lwf.distillation")
    assert logged - without == {"loss/distillation"}
    assert less.count("dot_general") < work.count("dot_general")

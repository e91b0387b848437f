"""What every program is compiled with."""

import os
import re

import jax
import numpy as np
import pytest

from comem_jax import Learner
from comem_jax.devices import compiling
from comem_jax.devices.compiling import Jitted
from tests.support import REPOSITORY, python, quick_config, slow

A_RUN = """
import sys
from comem_jax import Learner
from comem_jax.data.scenes.questions import question_task
from tests.support import decode_image, quick_config

learner = Learner(quick_config(tune=sys.argv[1], hub_discount=0.5, data__tasks="studio,neon",
                               data__kind="classification"))
learner.learn_stream()
questions = question_task("color", "studio", ["color"], train=16, val=0, test=0).train
rows = [(decode_image(e.image), e.texts[0], e.targets[0].given[0]) for e in questions]
learner.learn(rows, test=rows)
learner.learn([(image, answer) for image, _, answer in rows], name="classes")
learner.export(sys.argv[2])
"""


@pytest.mark.parametrize("tune", [slow("head"), slow("lora")])
def test_no_float32_product_of_a_run_is_left_to_the_devices_default(tmp_path, tune):
    environment = os.environ | {"JAX_DUMP_IR_TO": str(tmp_path / "programs")}
    process = python("-c", A_RUN, tune, tmp_path / "model", env=environment)
    assert process.returncode == 0, process.stderr[-2000:]
    products = [
        (path.name, line)
        for path in (tmp_path / "programs").glob("*.mlir")
        for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", path.read_text())
    ]
    assert len(products) > 100
    assert {name for name, line in products if "HIGHEST" not in line} == set()


def test_only_this_module_and_the_workspace_call_jit():
    sources = (REPOSITORY / "comem_jax").rglob("*.py")
    callers = {path.name for path in sources if re.search(r"\.jit\b", path.read_text())}
    assert callers == {"compiling.py", "workspace.py"}


@pytest.mark.parametrize(("users", "expected"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH,")])
def test_products_are_exact_unless_the_user_says_otherwise(users, expected):
    with jax.default_matmul_precision(users):
        traced = Jitted(lambda x: x @ x).trace(np.eye(2))
        assert expected in traced.lower().as_text()
        assert jax.config.jax_default_matmul_precision == users


@pytest.mark.usefixtures("quick_runs")
def test_determinism_reaches_a_function_that_was_compiled_before(monkeypatch):
    monkeypatch.setattr(compiling, "_options", {})
    given, jit = [], jax.jit

    def spy(function, compiler_options, **options):
        given.append(compiler_options)
        return jit(function, compiler_options=compiler_options, **options)

    double = Jitted(lambda x: 2 * x)
    for deterministic in (False, True):
        Learner(quick_config(deterministic=deterministic))
        with monkeypatch.context() as patch:
            patch.setattr(jax, "jit", spy)
            assert double(np.ones(())) == 2  # XLA refuses an option that it does not know
    assert given == [{}, {"xla_gpu_exclude_nondeterministic_ops": True}]

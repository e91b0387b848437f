from tests.methods.rival_runs import after_first, second_step, streams  # noqa: F401

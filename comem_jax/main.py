"""Runs an experiment: `python -m comem_jax.main --config=configs/retrieval.py`."""

import argparse
import logging
import sys
import time
from collections.abc import Sequence

from comem_jax.cli.terminal import CONFIG_HELP, parse_with_overrides, run_command

logger = logging.getLogger("comem_jax.main")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m comem_jax.main",
        description="Learns a stream of tasks, and scores every task after each.",
        epilog=CONFIG_HELP,
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, metavar="FILE[:PRESET]")
    parser.add_argument(
        "--workdir",
        default=time.strftime("runs/%Y%m%d-%H%M%S"),
        help="where the run is saved, and resumed from (default: a new folder under runs/)",
    )
    options = parse_with_overrides(parser, arguments)

    def experiment() -> None:
        from comem_jax import Learner, load_config

        config = load_config(options.config, options.overrides)
        logger.info(
            "The run is saved in %s; --workdir with that folder resumes it.", options.workdir
        )
        learner = Learner(config, options.workdir)
        learner.learn_stream()
        print(learner)

    return run_command(experiment, options.overrides)


if __name__ == "__main__":
    sys.exit(main())

"""The `comem` command."""

from comem_jax.cli.flags import main

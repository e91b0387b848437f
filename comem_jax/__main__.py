"""`python -m comem_jax` is the `comem` command."""

import sys

from comem_jax.cli import main

sys.exit(main())

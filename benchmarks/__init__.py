"""Scripts that measure. This file keeps an installed `benchmarks` from hiding them from tests."""

"""Benchmarks whose files make a stream by rules of their own. docs/protocols.md has the rules."""

from comem_jax.data.protocols.assembly import Protocol
from comem_jax.data.protocols.clove import CLOVE
from comem_jax.data.protocols.construct_vl import CONSTRUCT_VL
from comem_jax.data.protocols.vqacl import VQACL

# By the name of their section in the `data` settings. The first to find its files reads them.
PROTOCOLS: dict[str, Protocol] = {"svlc": CONSTRUCT_VL, "vqacl": VQACL, "clove": CLOVE}

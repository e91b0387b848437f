"""The concept-graph memory and its sampler. All of it runs on the host, in NumPy and igraph."""

from comem_jax.memory.episode import Episode
from comem_jax.memory.memory import ConceptMemory
from comem_jax.memory.sampler import Sampler
from comem_jax.memory.settings import MemorySettings, SamplerSettings

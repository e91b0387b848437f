"""Concept induction: captions to typed triplets, and the visual verifier that checks them."""

from comem_jax.concepts.claims import prompt
from comem_jax.concepts.evidence import Sample, Verdict
from comem_jax.concepts.extraction import ConceptSettings, Extractor, parser_warning, triplet_share
from comem_jax.concepts.gates import GateSettings, entropy_threshold, warn_of_idle_gates
from comem_jax.concepts.parsers.rules import Parser, RuleParser
from comem_jax.concepts.verifier import Verifier, VerifierSettings

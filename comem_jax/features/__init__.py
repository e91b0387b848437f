"""Turns examples into features: the encoder, its cache, and the feature sets that hold them."""

from comem_jax.features.encoder import Encoder
from comem_jax.features.passes import Feature
from comem_jax.features.sets import FeatureSet, PairBatch, TrainingSet

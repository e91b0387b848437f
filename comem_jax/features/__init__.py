"""Turns examples into features: the encoder, its cache, and the feature sets that hold them."""

"""Reads and writes pretrained models in the layout of transformers."""

"""Puts a model to use outside a run: indexes, search and export."""

"""Walks a dataset's folder, and opens its files as people save them."""

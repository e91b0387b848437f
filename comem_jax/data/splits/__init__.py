"""Finds a task's train, val and test splits, or makes them."""

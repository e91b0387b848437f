"""Turns a table's columns and cells into images, texts and targets."""

"""Readers for the files of particular public datasets."""

"""Continual metrics, and the tables and files that report them."""

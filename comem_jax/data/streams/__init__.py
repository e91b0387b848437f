"""Finds the tasks of a stream, and finds them again in a later process."""

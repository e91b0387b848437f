"""Judges an update: how much of it to keep, whether it helped, and what it may have cost."""

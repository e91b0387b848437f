"""One stage's optimisation: its batches, its step and its optimizers."""

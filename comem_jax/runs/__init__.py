"""A run: the loop over a stream of tasks, its scores, and the folder that keeps both."""

"""The kinds of task. Each adds a supervised loss and a score to the shared loop."""

"""What a run gives away about its training data, and how to take something out of it."""

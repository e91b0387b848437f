"""The rivals that were made for questions and statements."""

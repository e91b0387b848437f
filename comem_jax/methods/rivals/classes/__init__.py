"""The rivals that were made for classification."""

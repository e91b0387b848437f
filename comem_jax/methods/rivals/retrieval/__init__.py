"""The rivals that were made for images with captions."""

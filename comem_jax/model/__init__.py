"""The model that is served, and what predicts with it. Nothing here trains."""

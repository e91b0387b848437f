"""Loads and checks settings. Their defaults are in `presets/`."""

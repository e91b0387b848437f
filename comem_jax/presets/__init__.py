"""The experiments that ship with the package. Each module has `get_config(preset)`."""

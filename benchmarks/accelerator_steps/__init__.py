"""The steps of `accelerator_check.py`. Each is a module whose `run(job)` returns a summary."""

"""From files to examples to batches, and the built-in scenes."""

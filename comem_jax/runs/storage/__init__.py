"""How a run is stored: its workdir, its checkpoints, and their formats."""

"""CoMem in JAX: continual adaptation of CLIP and SigLIP with a concept-graph memory."""

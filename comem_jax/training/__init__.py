"""The mesh, the jitted step, the feature cache and the loop over a stream."""

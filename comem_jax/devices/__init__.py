"""Where the work runs: compiling, the device mesh, and several hosts as one."""

"""CoMem: its work on the host, its objective on the device, and its replay networks."""

"""The methods that CoMem is measured against. docs/rivals.md says how faithful each is."""

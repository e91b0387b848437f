"""Learning under `privacy.epsilon`: what is public, the one release of a task, and the ledger."""

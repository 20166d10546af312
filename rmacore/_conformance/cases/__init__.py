"""The cases. Each runs on every rank, and must be free of races by the ordering rules."""

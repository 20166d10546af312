"""Pure functions from layouts or counts to transfers. They need no team and do no I/O."""

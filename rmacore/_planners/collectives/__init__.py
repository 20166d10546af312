"""One rank's steps in a collective call, over buffers that are named by number."""

"""The ranks of one node, which map each other's memory."""

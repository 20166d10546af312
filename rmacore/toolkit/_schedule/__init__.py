"""From an exchange to steps, and the executor of steps in Python."""

"""The reference version of a transport's optional methods."""

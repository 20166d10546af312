"""The collective calls on arrays and objects, and what runs their plans."""

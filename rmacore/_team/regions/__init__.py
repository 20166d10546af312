"""Regions: places in a window or an array, and the operations on them."""

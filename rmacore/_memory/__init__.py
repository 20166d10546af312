"""Descriptions of memory: forms, their overlap, and the arrays of other libraries."""

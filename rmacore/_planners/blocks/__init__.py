"""Planning an in-place redistribution of blocks.

``balanced`` (with ``credits``) and ``cyclic`` see only counts, and decide how many blocks cross
between which ranks in which round. ``routing``, ``landing`` and ``shuffle`` see one rank's slots.
"""

"""The collective planning calls: they check arguments, ask a planner, and make a schedule."""

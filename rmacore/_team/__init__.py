"""What users hold: the team, its windows, regions, flags, streams and schedules."""

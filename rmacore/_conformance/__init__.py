"""The conformance suite: what every backend owes, as tests that run on each rank."""

"""Random rows for routers, and where NumPy says that they end."""

import numpy as np

from rmacore._conformance.helpers import assert_holds, read

GRAPHS = {
    "all": lambda rank, size: None,
    "ring": lambda rank, size: [(rank - 1) % size, (rank + 1) % size],
    "chain": lambda rank, size: [rank + 1 if rank + 1 < size else None],
    "star": lambda rank, size: [0],
}


class Traffic:
    """Every rank's rows and their destinations, which each rank works out alike."""

    def __init__(self, team, graph="all", most=20, shape=(3,), dtype="i8", seed=0):
        rng = np.random.default_rng(seed)
        self.rank, self.all_rows, self.all_ranks = team.rank, [], []
        for rank in range(team.size):
            listed = GRAPHS[graph](rank, team.size) or range(team.size)
            count = rng.integers(most // 2, most + 1) if seed % 3 or rank != seed % team.size else 0
            choices = [-1, rank, *(each for each in listed if each is not None)]
            self.all_ranks.append(rng.choice(choices, count))
            self.all_rows.append(rng.integers(1, 2**40, (count, *shape)).astype(dtype))
        self.rows, self.ranks = self.all_rows[self.rank], self.all_ranks[self.rank]
        pairs = zip(self.all_rows, self.all_ranks, strict=True)
        parts = [rows[ranks == self.rank] for rows, ranks in pairs]
        self.received = np.concatenate(parts, dtype=dtype)
        self.senders = np.repeat(np.arange(team.size), [len(part) for part in parts])

    def answered(self, answers):
        """What a reply gives, where ``answers`` has a row for each that was sent."""
        result = answers.copy()
        result[self.ranks < 0] = np.zeros((), result.dtype)
        return result

    def check_migration(self, array, count):
        live = read(array)[:count]
        assert count == len(self.received)
        assert sorted(live.tolist()) == sorted(self.received.tolist())
        stayers = np.flatnonzero(self.ranks[:count] == self.rank)
        assert_holds(live[stayers], self.rows[stayers], "in rows that had no need to move")

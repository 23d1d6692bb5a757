#!/usr/bin/env python3
"""Estimates pi on as much of the cluster as is the group's share."""

import random

import weir_cluster

THROWS, ROUNDS = 100_000, 40


def hits(seed: int) -> int:
    dice = random.Random(seed)
    return sum(dice.random() ** 2 + dice.random() ** 2 < 1 for _ in range(THROWS))


with weir_cluster.Executor(max_workers=8) as pool:
    print(f"{4 * sum(pool.map(hits, range(ROUNDS))) / (THROWS * ROUNDS):.2f}")

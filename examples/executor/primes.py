"""Counts primes on the cluster, with the interface of Python's own process pool."""

import math

import muster

STEP = 10_000


def count_primes(start: int) -> int:
    numbers = range(max(start, 2), start + STEP)
    return sum(all(number % divisor for divisor in range(2, math.isqrt(number) + 1)) for number in numbers)


with muster.Executor(max_workers=4, memory="200MiB") as pool:
    print(sum(pool.map(count_primes, range(0, 10 * STEP, STEP))), "primes below", 10 * STEP)

"""One trial: fits a line to noisy points by gradient descent, and prints the loss."""

import json
import os
import random


def train(rate: float, momentum: float) -> float:
    rng = random.Random(0)
    points = [(x, 3 * x + rng.gauss(0, 0.1)) for x in (rng.uniform(-1, 1) for _ in range(1000))]
    slope = velocity = 0.0
    for _ in range(20):
        gradient = sum(2 * x * (slope * x - y) for x, y in points) / len(points)
        velocity = momentum * velocity - rate * gradient
        slope += velocity
    return sum((slope * x - y) ** 2 for x, y in points) / len(points)


if __name__ == "__main__":
    print(train(**json.loads(os.environ["MUSTER_LINE"])))

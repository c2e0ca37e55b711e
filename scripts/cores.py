"""Tells the samples of a race that were taken on near cores from those on distant ones."""

from collections.abc import Iterable

NEAR = 2.0  # times the distance that a tenth of the run's samples are within


def near_limit(distances: Iterable[float]) -> float:
    """The greatest distance that counts as near.

    It does not go by the smallest, or one lucky sample would make all the others distant.
    """
    ordered = sorted(distances)
    return NEAR * ordered[len(ordered) // 10] if ordered else 0

"""Seeds that are derived from the experiment's seed and a position in the plan, never from a rank."""

from enum import IntEnum

_MASK = (1 << 64) - 1


class Purpose(IntEnum):
    """What a derived seed is for. Stored runs depend on these values: never change one."""

    ORDER = 1
    FETCH = 2
    FORWARD = 3
    UPDATE = 4
    EVALUATE = 5
    DESCRIBE = 6
    STREAM = 7
    ENTROPY = 8


def derive(seed: int, *place: int) -> int:
    """A 64-bit seed, mixed with the SplitMix64 finaliser, which is many times cheaper than NumPy's SeedSequence."""
    state = 0
    for word in (seed, *place):
        state = (state + int(word) + 0x9E3779B97F4A7C15) & _MASK  # A NumPy integer would overflow.
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state

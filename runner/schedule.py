"""The schedule of audits, in which a run checks its own assumptions."""


def is_audited(count: int) -> bool:
    """Whether the `count`-th step, replay or change by a hook is audited: 1, 2, 16, 256, 4096 and so on."""
    return count == 2 or (count.bit_count() == 1 and count.bit_length() % 4 == 1)

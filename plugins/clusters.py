"""Where a run's processes start."""


class Local:
    """Every process on this host."""


class Auto(Local):
    """The cluster that the environment describes, else local processes."""

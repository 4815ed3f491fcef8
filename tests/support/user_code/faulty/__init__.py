"""Parts with planted faults, which Lockstep must report or survive."""

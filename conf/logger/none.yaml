# The run folder is always written.

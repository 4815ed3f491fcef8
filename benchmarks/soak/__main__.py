"""The soak's command. Its jobs are spawned, and could not import their functions from a package's __main__."""

import sys

from benchmarks.soak.trials import main

sys.exit(main(sys.argv[1:]))

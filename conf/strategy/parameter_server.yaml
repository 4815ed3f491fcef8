_target_: runner.plugins.strategies.ParameterServer
mode: sync  # sync or async
servers: 1
max_staleness: auto  # For async, in updates. auto is twice the workers, and null is no bound.
aggregate: null  # For sync: update after this many slices, and drop the rest.

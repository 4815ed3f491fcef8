_target_: runner.plugins.clusters.Auto
interface: null  # Unset: the one on the route to the first host.
port: null  # Where the tasks meet. Unset: what the cluster gives.
start_timeout: null  # Seconds to wait for a task to start. Unset: trainer.timeout, or 6 hours for a pod.
trusted_network: false  # Go on without a secret, so that anyone who reaches the hosts can join the run.

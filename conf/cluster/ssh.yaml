_target_: runner.plugins.clusters.Ssh
hosts: []  # As your ssh config knows them. The first holds the run folder.
hosts_file: null  # One host per line, in place of hosts.
command: [ssh]
python: null  # On the hosts. Unset: this one if they have it, else python3.
workdir: null  # On the hosts. Unset: this folder if they have it, else their home.
address: null  # Of the first host, for the others. Unset: the one at which ssh reached it.
interface: null
port: null

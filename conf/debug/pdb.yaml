# @package _global_
# Opens the debugger where the run raises.
debug:
  pdb: true

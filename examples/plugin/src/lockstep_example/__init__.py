"""An example of a Lockstep plugin. Checking a config imports this file, so it must not import torch."""

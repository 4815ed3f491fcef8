"""Clusters, hosts and servers on this machine."""

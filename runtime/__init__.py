"""Runs plans: the device interface, memory pools, caches, and one folder per back end."""

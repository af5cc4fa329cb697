"""The workloads of `tools/bench`. They use the public API only, with default settings."""

"""One printer per language. Printers spell syntax, and decide nothing else."""

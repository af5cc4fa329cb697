"""The parts of `tools/torch-check`, which compares the lazyml device of PyTorch with its CPU."""

"""The Tensor handle, and what happens to handles: building, writing, realising."""

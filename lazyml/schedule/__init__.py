"""From a graph to a plan: which nodes share a kernel, in what order, and in which memory."""

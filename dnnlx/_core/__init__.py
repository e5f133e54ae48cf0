"""What every family shares: arrays and layouts, the epilogue, primitives and their cache, kernels and threads."""

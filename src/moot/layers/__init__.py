"""The blocks that models are made of. Each declares its weights, and computes only through `Kernels`."""

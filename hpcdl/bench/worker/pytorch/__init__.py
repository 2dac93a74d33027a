"""The allreduce and training benchmarks in PyTorch, with their libraries and models."""

"""Reduces an optimizer's gradients during the backward pass: hooks, buckets and Adasum."""

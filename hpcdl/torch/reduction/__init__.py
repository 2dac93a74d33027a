"""Reduces an optimizer's gradients: hooks, buckets, the ranks' vote, and Adasum."""

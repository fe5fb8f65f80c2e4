"""Stacks of the built-in networks, as batched matrix products."""

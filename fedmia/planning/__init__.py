"""Computes splits, mechanisms, applicable bounds and cache keys before any training."""

"""Immutable DP mechanisms, their accounting, and upper bounds on advantage."""

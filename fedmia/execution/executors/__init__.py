"""Executors run a study's batches. All of them return the same results, in the same order."""

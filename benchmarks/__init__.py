"""Benchmarks. Each ratio compares timings from one run on the same cores."""

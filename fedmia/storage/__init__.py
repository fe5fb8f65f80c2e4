"""Reads and writes the output directory and the trial cache. No torch."""

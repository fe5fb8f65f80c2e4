"""Errors, the settings base class, random streams, user code and the process pool. No torch."""

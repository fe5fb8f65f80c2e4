"""Per-record losses and gradient statistics against model updates."""

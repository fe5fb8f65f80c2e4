"""Model specifications and their initial weights."""

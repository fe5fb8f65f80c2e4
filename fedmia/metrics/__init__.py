"""Computes estimates and verdicts from membership scores. A higher score means "member"."""

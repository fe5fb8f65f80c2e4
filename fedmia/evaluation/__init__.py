"""Turns the attacks' statistics into scores and result tables."""

"""Runs a study, and schedules its batches locally, on Ray or on Flower."""

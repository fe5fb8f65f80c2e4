"""Trains one batch of trials and collects the attacks' statistics."""

"""Gradient inversion: the server reconstructs records from an update."""

from fedmia.attacks.inversion.attack import GradientInversion, Reconstruction

__all__ = ["GradientInversion", "Reconstruction"]

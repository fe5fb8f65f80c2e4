"""Active attacks, and the training protocols that they run."""

from fedmia.attacks.active.attacks import GradientAscent, Isolation

__all__ = ["GradientAscent", "Isolation"]

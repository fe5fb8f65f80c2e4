"""Digestive networks (Lee et al. 2021), and the attack variants that evaluate them."""

from fedmia.defenses.digestive.defense import Digestive

__all__ = ["Digestive"]

"""Membership inference attacks, which map an observer's view to scores. One module per family."""

from fedmia.attacks.base import Attack, History
from fedmia.attacks.round_attack import RoundAttack
from fedmia.core.settings import import_submodules

import_submodules(__name__)

__all__ = ["Attack", "History", "RoundAttack"]

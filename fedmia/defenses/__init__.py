"""The defenses: one module per kind, with its settings and hooks."""

from fedmia.core.settings import import_submodules
from fedmia.defenses.base import Defense

import_submodules(__name__)

__all__ = ["Defense"]

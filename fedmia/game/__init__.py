"""Subpopulations, client partitions, and the split of a table into members and non-members."""

from fedmia.game.split_registry import register_split

__all__ = ["register_split"]

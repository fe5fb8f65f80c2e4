"""The command line."""

from fedmia.cli.commands import app

__all__ = ["app"]

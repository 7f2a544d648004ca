"""The `tightbit` command."""

from tightbit.cli._app import main

__all__ = ["main"]

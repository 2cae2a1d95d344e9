"""Drop-in replacements for other libraries' losses: import the module of the one you use."""

from . import repdistiller, zoo

__all__ = ["repdistiller", "zoo"]

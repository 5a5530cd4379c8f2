"""The back ends, and the choice among them."""

from pdavi_fast.backends.selection import NAMES, describe, get_backend_name, select_implementation, use_backend

__all__ = ["NAMES", "describe", "get_backend_name", "select_implementation", "use_backend"]

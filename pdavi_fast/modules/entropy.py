"""`entropy`, at dalib's and TLlib's import path."""

from pdavi_fast.ops import entropy

__all__ = ["entropy"]

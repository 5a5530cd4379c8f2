"""Methods of `pdavi_fast.adaptation`, at TLlib's import paths."""

from pdavi_fast.normalization import afn

__all__ = ["afn"]

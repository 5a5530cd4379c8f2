"""Methods of `pdavi_fast.adaptation`, at TLlib's import paths."""

from pdavi_fast.reweight import iwan, pada

__all__ = ["iwan", "pada"]

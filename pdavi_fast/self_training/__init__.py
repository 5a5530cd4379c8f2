"""Methods of `pdavi_fast.adaptation`, at TLlib's import paths."""

from pdavi_fast.self_training import mcc

__all__ = ["mcc"]

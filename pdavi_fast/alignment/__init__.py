"""Methods of `pdavi_fast.adaptation`, at TLlib's import paths."""

from pdavi_fast.alignment import bsp, cdan, coral, dan, dann, jan, mdd

__all__ = ["bsp", "cdan", "coral", "dan", "dann", "jan", "mdd"]

"""PADA, at TLlib's import path."""

from pdavi_fast.adaptation.pada import AutomaticUpdateClassWeightModule, ClassWeightModule

__all__ = ["AutomaticUpdateClassWeightModule", "ClassWeightModule"]

"""CORAL, at TLlib's import path."""

from pdavi_fast.adaptation.coral import CorrelationAlignmentLoss

__all__ = ["CorrelationAlignmentLoss"]

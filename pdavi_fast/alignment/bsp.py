"""BSP, at TLlib's import path."""

from pdavi_fast.adaptation.bsp import BatchSpectralPenalizationLoss, ImageClassifier

__all__ = ["BatchSpectralPenalizationLoss", "ImageClassifier"]

"""AFN, at TLlib's import path."""

from pdavi_fast.adaptation.afn import AdaptiveFeatureNorm, Block, ImageClassifier

__all__ = ["AdaptiveFeatureNorm", "Block", "ImageClassifier"]

"""DAN, at TLlib's import path."""

from pdavi_fast.adaptation.dan import ImageClassifier, MultipleKernelMaximumMeanDiscrepancy

__all__ = ["ImageClassifier", "MultipleKernelMaximumMeanDiscrepancy"]

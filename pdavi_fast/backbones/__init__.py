"""Samples to features: timm models and modules of the caller's, the feature cache, and feature files."""

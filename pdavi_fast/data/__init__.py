"""Readers: a path or an object in, a `Domain` out."""

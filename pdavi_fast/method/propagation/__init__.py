"""Our labeller: label propagation over the target's nearest-neighbour graph."""

"""The training loop, what feeds it, and the estimator around it."""

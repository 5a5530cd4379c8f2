"""A run from files to results: its recipe, folder, checkpoints, predictions and report."""

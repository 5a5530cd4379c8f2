"""What is kept on disk: who may replace a file, versioned JSON and tensors, models, and the earlier format."""

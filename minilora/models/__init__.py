"""The model families, and how a checkpoint gets into them."""

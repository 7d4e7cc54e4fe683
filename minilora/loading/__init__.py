"""Describe a model without its weights, then load it."""

"""From examples to a step of the optimiser. Start with loop.py."""

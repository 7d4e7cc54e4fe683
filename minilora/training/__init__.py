"""The training loop, and what surrounds it in a run. Start with loop.py."""

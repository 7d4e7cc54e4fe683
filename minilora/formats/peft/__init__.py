"""Adapters in PEFT's format. What changes the maths is either honoured or refused."""

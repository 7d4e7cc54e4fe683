"""Conversations -> tokens: the tokenizer, and the chat templates."""

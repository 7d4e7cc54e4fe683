"""The folders that hold results: which files are minilora's, and every change to them."""

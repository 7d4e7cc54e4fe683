"""One file for each command. They are thin, and they print the results."""

"""From the options to the parts of a run."""

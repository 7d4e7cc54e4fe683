"""From the options to a run that is ready to step. The rest of training takes only values."""

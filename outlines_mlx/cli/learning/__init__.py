"""The commands that learn from labelled rows, `fit` and `evaluate`, and using what they save."""

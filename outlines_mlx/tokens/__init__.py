"""Token bytes, end tokens and stop strings."""

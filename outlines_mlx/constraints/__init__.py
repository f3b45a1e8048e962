"""From an output type to masks. Knows a vocabulary, but no model."""

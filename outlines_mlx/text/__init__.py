"""Between text and tokens: exact bytes, prompts, end tokens and stop strings."""

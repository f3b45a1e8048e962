"""The KV cache: its arrays, which row has which lane of them, and the prefixes that are kept."""

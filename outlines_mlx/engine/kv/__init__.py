"""The KV cache: its arrays, where each row is in them, and the prefixes that are kept."""

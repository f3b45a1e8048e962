"""The scheduler, the forward pass and the KV cache. They know tokens, but no text."""

from ..compat import host

host.import_mlx_lm()

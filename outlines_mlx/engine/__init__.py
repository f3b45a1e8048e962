"""The forward pass, its caches and the one loop that drives it. Knows tokens, but no text."""

from .. import host

host.import_mlx_lm()

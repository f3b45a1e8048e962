"""Reading a checkpoint as its makers meant it, where mlx-lm would not."""

from ..compat import host

host.import_mlx_lm()

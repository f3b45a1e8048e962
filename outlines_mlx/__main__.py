"""`python -m outlines_mlx` is the `outlines-mlx` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())

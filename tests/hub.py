"""Real weights from the Hugging Face Hub."""

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import outlines_mlx


def load(name, **options):
    """Skips the test if the files are neither cached nor to be had. Other errors fail it."""
    try:
        return outlines_mlx.load(name, **options)
    except outlines_mlx.LoadError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip(f"{name} could not be downloaded")
        raise

from typing import NamedTuple

import pytest

from outlines_mlx.engine.network import Network


class Pass(NamedTuple):
    rows: int
    width: int
    wanted: int


@pytest.fixture
def passes(monkeypatch):
    """Every forward pass, those of a model's self-check included."""
    seen, forward = [], Network.forward

    def recording(self, layout, cache, wanted, *rest):
        seen.append(Pass(len(layout.rows), layout.width, len(wanted)))
        return forward(self, layout, cache, wanted, *rest)

    monkeypatch.setattr(Network, "forward", recording)
    return seen

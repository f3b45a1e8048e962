"""`check` passes on a sound engine, and fails on each fault that a device could bring."""

import json
import os
import subprocess
import sys

import mlx.core as mx
import pytest
import tiny

import outlines_mlx
from outlines_mlx import checking
from outlines_mlx.checking import findings, workloads
from outlines_mlx.engine import network, numerics


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(findings, "_RUNS", 1)
    monkeypatch.setattr(workloads, "_LONG_PROMPT", 270)
    monkeypatch.setattr(workloads, "_ROWS", 4)


def wrong_in(model):
    return {each.work for each in checking.examine(model) if not each.is_right}


def test_it_prints_a_table_in_which_all_is_right(cli):
    done = cli("check")
    rows = [line.split("|")[1:-1] for line in done.out.splitlines() if line.startswith("|")][2:]
    assert (done.status, done.err) == (0, "")
    assert [row[2].strip() for row in rows] == ["right"] * 7
    assert sum(row[-1].strip().endswith("x") for row in rows) == 4
    assert "- network: llama" in done.out and "raised" not in done.out


def test_a_wrong_position_in_a_tree_fails_the_command(cli, monkeypatch):
    cli("score", "Loaded, so that the check at loading has passed.")
    monkeypatch.setattr(network._PerTokenRope, "__call__", lambda self, x, offset: self._inner(x))
    done = cli("check", "--json")
    report = json.loads(done.out)
    by_work = {each["work"]: each["is_right"] for each in report["findings"]}
    assert (done.status, report["is_right"]) == (1, False)
    assert (by_work["35 labels"], by_work["a float32 product"]) == (False, True)
    assert "35 labels" in done.err


@pytest.mark.fails_passes
def test_a_workload_that_raises_is_a_finding_and_the_rest_still_run(model, monkeypatch):
    def broken(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(numerics, "top_tokens", broken)
    found = list(checking.examine(model))
    assert len(found) == 7
    assert not found[1].is_right and "no such kernel" in found[1].failure


def test_rounding_in_bfloat16_on_a_hybrid_is_no_fault():
    tokenizer = tiny.byte_tokenizer()
    hybrid = tiny.network("qwen3_5", len(tokenizer))
    hybrid.set_dtype(mx.bfloat16)
    assert not wrong_in(outlines_mlx.from_mlxlm(hybrid, tokenizer))


@pytest.mark.parametrize(("given", "used"), [({}, "0"), ({"MLX_ENABLE_TF32": "1"}, "1")])
def test_tf32_is_off_unless_it_is_asked_for(given, used):
    environment = {k: v for k, v in os.environ.items() if k != "MLX_ENABLE_TF32"} | given
    program = "import os, outlines_mlx; print(os.environ['MLX_ENABLE_TF32'])"
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [
        used.encode()
    ]

import os
import signal

# Compiling kernels for each tiny shape would take far longer than running them.
os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests count passes, so their costs stay as estimated. `tiny.set_limits` pins others.
os.environ["OUTLINES_MLX_TIME_PASSES"] = "0"

import outlines_mlx  # isort: skip  # noqa: F401  # Before MLX, so that OpenBLAS is used.

import hub
import hypothesis
import pytest
import tiny

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model():
    """A random llama with a byte-level vocabulary and a chat template."""
    return tiny.model()


@pytest.fixture(scope="session")
def sentencepiece_model():
    """A random llama with a real SentencePiece vocabulary, a BOS and a padded output layer."""
    return tiny.model(tokenizer=tiny.sentencepiece_tokenizer(), padding=64)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a model like `model`."""
    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def smollm():
    return hub.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")


@pytest.fixture(autouse=True)
def no_failed_passes(request, caplog):
    """The scheduler gets past a failed pass with smaller ones, which could hide a fault in it."""
    yield
    if not request.node.get_closest_marker("fails_passes"):
        assert not [m for r in caplog.get_records("call") if "pass failed" in (m := r.getMessage())]

"""Threads, interruptions, limits and bad options leave the model right and usable."""

import gc
import itertools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import interegular
import pytest
import tiny
from outlines.types import CFG, Regex

import outlines_mlx
from outlines_mlx import ConstraintError, LoadError
from outlines_mlx.engine.sampler import Sampler

DIGITS = Regex(r"n=\d{8}")
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}


def test_a_model_loaded_in_one_thread_serves_several_others():
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(tiny.model, rope_scaling=LLAMA3_ROPE).result()

    def work(index):
        prompt = f"The same long beginning for all, and then {index}"
        return model(prompt, DIGITS), model.rank(prompt, ["a", "b", "c"]).best.text

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(12)))
    assert together == [work(index) for index in range(12)]


def test_a_half_read_stream_survives_other_calls_and_other_threads(model):
    whole = model("a", DIGITS)
    stream, abandoned = model.stream("a", DIGITS), model.stream_tokens("b", DIGITS)
    head = "".join(itertools.islice(stream, 4))
    next(abandoned)
    assert model("a", DIGITS) == whole
    with ThreadPoolExecutor(1) as pool:
        assert head + pool.submit("".join, stream).result() == whole
    abandoned.close()
    assert list(abandoned) == [] and abandoned.completion is None


@pytest.mark.parametrize("at_pass", [1, 2, 4])
def test_ctrl_c_in_mid_step_leaves_the_model_usable(monkeypatch, at_pass):
    model = tiny.model("gemma3_text")
    prompts = [f"The same long beginning for all, and then {index}" for index in range(3)]
    expected = model.batch(prompts, DIGITS)
    model.prefix_cache.clear()
    count, read = itertools.count(1), Sampler.results

    def interrupted(self):
        if next(count) == at_pass:
            raise KeyboardInterrupt
        return read(self)

    monkeypatch.setattr(Sampler, "results", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.batch(prompts, DIGITS)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.batch, prompts, DIGITS).result() == expected


def test_constraints_are_compiled_once_and_not_kept_for_ever(model):
    assert model.compile({"const": 0}) is model.compile({"const": 0})
    assert model.compile(list[int]) is model.compile(list[int])
    assert model.compile([1, 2]) is not model.compile([True, 2])
    first = weakref.ref(model.compile({"const": 0}))
    for index in range(1, 100):
        model.compile({"const": index})
    gc.collect()
    assert first() is None


def test_a_model_that_is_dropped_frees_its_vocabulary():
    model = tiny.model()
    model("?", DIGITS)
    vocabulary = weakref.ref(model._encoder.vocabulary)
    del model
    gc.collect()
    assert vocabulary() is None


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def doubling(depth):
    levels = {f"l{n}": {"allOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/l0", "$defs": levels | {f"l{depth}": {}}}


def chain(length):
    edges = {state: {0: state + 1} for state in range(length)}
    alphabet = interegular.fsm.Alphabet({"a": 0})
    return interegular.FSM(alphabet, range(length + 1), 0, {length}, edges)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: list(range(100_001)), "100,000 choices"),
        (lambda: Regex("a" * 200_001), "200,000 characters in a regex"),
        (lambda: Regex(r"\w" * 50_000), "classes written out"),
        (lambda: Regex("(" * 5000 + "a" + ")" * 5000), "50 nested groups"),
        (lambda: Regex("a{100001}"), "100,000 repetitions"),
        (lambda: Regex("((a{1000}){1000}){1000}"), "shortest match"),
        (lambda: CFG("start: " + '"a" ' * 200_000), "characters in a grammar"),
        (lambda: {"description": "a" * 500_001}, "500,000 characters in a schema"),
        (lambda: nested(101), "100 nested"),
        (lambda: nested(5000), "100 nested"),
        (lambda: doubling(40), "10,000 subschemas"),
        (lambda: chain(10_001), "10,000 states"),
    ],
)
def test_input_past_a_limit_is_refused_by_that_limit(model, make, limit):
    with pytest.raises(ConstraintError, match=limit):
        model.compile(make())


def test_input_at_a_limit_is_taken(model):
    assert model.compile(nested(99)).accepts("[[]]")
    assert model.compile(Regex("(" * 50 + "a|b" + ")+" * 50)).accepts("ab")
    assert model.compile(chain(9_999)).accepts("a" * 9_999)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_token": 3}, TypeError, "did you mean 'max_tokens'"),
        ({"k": 3}, TypeError, "unknown option 'k'"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be"),
        ({"max_tokens": True}, ValueError, "max_tokens must be"),
        ({"temperature": float("nan")}, ValueError, "temperature must be"),
        ({"top_p": 0}, ValueError, "top_p must be"),
        ({"stop_at": [""]}, ValueError, "stop_at must be"),
        ({"on_limit": "go"}, ValueError, "'stop' or 'close'"),
        ({"logit_bias": {"a": 1}}, ValueError, "logit_bias must be"),
        ({"logit_bias": {420: 1}}, ValueError, "ids end at 419"),
        ({"sampler": max, "top_k": 2}, ValueError, "excludes top_k"),
        ({"rank_fields": True}, ValueError, "JSON"),
        ({"by": "token_mean"}, ValueError, "choices only"),
    ],
)
def test_a_bad_option_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        model.complete("?", **options)


def test_options_that_a_call_would_ignore_are_refused(model):
    with pytest.raises(TypeError, match="needs thinking"):
        model.rank("?", ["a", "b"], temperature=1.0)
    with pytest.raises(TypeError, match="top_k needs thinking; for the best few, pass k"):
        model.rank("?", ["a", "b"], top_k=1)
    with pytest.raises(TypeError, match="unknown option 'top_k'"):
        model.score("blue seven spoon", top_k=1)


def test_a_model_that_cannot_be_loaded_is_named(tmp_path, checkpoint):
    with pytest.raises(LoadError, match=r"cannot load the model .*config\.json"):
        outlines_mlx.load(tmp_path)
    with pytest.raises(LoadError, match="no such folder"):
        outlines_mlx.load(tmp_path / "missing")
    with pytest.raises(LoadError, match="adapter"):
        outlines_mlx.load(checkpoint, adapter_path=tmp_path / "adapter")
    with pytest.raises(ValueError, match="dtype"):
        outlines_mlx.load(checkpoint, dtype="int8")


def run(program, **environment):
    result = subprocess.run(
        ["env", *(f"{k}={v}" for k, v in environment.items()), sys.executable, "-c", program],
        capture_output=True,
        text=True,
        check=True,
    )
    return result.stdout + result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wheels have a slow BLAS")
def test_openblas_can_be_declined_and_its_absence_is_explained_once():
    loaded = "import outlines_mlx; print('libopenblas' in open('/proc/self/maps').read())"
    assert run(loaded, OUTLINES_MLX_NO_OPENBLAS="1") == "False\n"
    missing = """
import ctypes
def absent(*args, **kwargs): raise OSError
ctypes.CDLL = absent
from outlines_mlx.compat import host
host.advise_on_blas(), host.advise_on_blas()"""
    (line,) = run(missing, OUTLINES_MLX_NO_OPENBLAS="0").splitlines()
    assert "libopenblas0-pthread" in line


def test_importing_is_light_and_leaves_the_open_file_limit_alone():
    program = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
import outlines_mlx
print({"mlx", "outlines", "transformers"} & set(sys.modules))
outlines_mlx.load
print(resource.getrlimit(resource.RLIMIT_NOFILE))"""
    assert run(program) == "set()\n(200, 200)\n"

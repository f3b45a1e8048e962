"""/v1/completions, and the tokeniser routes that go with it."""

import itertools
import math

import numpy as np
import pytest
import tiny
from pytest import approx
from serving import assert_spelt, error_in, served, served_toy

TEXT = "The quick brown fox, 日本."
SCORING = {"echo": True, "max_tokens": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def bos_client(sentencepiece_model):
    with served(sentencepiece_model) as connected:
        yield connected


def assert_aligned(choice):
    columns = choice["logprobs"]
    assert len(set(map(len, columns.values()))) == 1
    assert "".join(columns["tokens"]) == choice["text"]
    assert columns["text_offset"] == [0, *itertools.accumulate(map(len, columns["tokens"][:-1]))]
    for token, logprob, top in zip(
        columns["tokens"], columns["token_logprobs"], columns["top_logprobs"], strict=True
    ):
        assert top is logprob is None or top[token] == logprob


def test_echo_of_token_ids_has_one_more_entry(client, model):
    choice = client.choice(prompt=[[11, 12, 13]], **SCORING)
    columns, table = choice["logprobs"], tiny.reference_logprobs(model, [11, 12, 13])
    assert columns["token_ids"] == [11, 12, 13, table[2].argmax()]
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    expected = [table[0, 12], table[1, 13], table[2].max()]
    assert columns["token_logprobs"][1:] == approx(expected, abs=1e-4)
    assert [max(top.values()) for top in columns["top_logprobs"][1:]] == approx(
        table.max(axis=1), abs=1e-4
    )
    assert_aligned(choice)


def test_the_end_token_is_the_generated_entry():
    with served_toy({"a": {"b": 0.9}, "b": {"<end>": 0.8, "a": 0.1}}) as client:
        choice = client.choice(prompt="ab", **SCORING | {"logprobs": 2})
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert choice["logprobs"]["tokens"] == ["a", "b", ""]
    assert choice["logprobs"]["top_logprobs"][2] == approx(
        {"": math.log(0.8), "a": math.log(0.1)}, abs=1e-4
    )


def test_no_tokens_means_scoring_alone(client, model):
    reply = client.ask(prompt=TEXT, echo=True, max_tokens=0, logprobs=0, top_k=1, temperature=1)
    (choice,) = reply["choices"]
    expected = [token.logprob for token in model.score(TEXT).tokens]
    assert (choice["text"], choice["finish_reason"]) == (TEXT, "length")
    assert choice["logprobs"]["token_logprobs"] == approx(expected, abs=1e-4)
    assert reply["usage"]["total_tokens"] == len(expected)
    assert_aligned(choice)
    assert client.choice(prompt=TEXT, max_tokens=0)["text"] == ""
    assert client.choice(prompt=TEXT, max_tokens=0, echo=True)["text"] == TEXT
    assert client.choice(prompt=[11], **SCORING | {"max_tokens": 0})["logprobs"]["token_ids"] == [
        11
    ]


def test_prompts_of_either_kind_in_order_and_never_as_chat(client, model):
    prompts = ["hello", [11, 12], "<|im_start|>user"]
    reply = client.ask(prompt=prompts, n=2, max_tokens=5)
    expected = [model.complete(prompt, chat=False, max_tokens=5) for prompt in prompts]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [c["text"] for c in reply["choices"]] == [e.text for e in expected for _ in range(2)]
    assert reply["usage"]["prompt_tokens"] == sum(each.usage.prompt_tokens for each in expected)
    assert client.choice(prompt=[11, 12], max_tokens=5)["text"] == expected[1].text


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("outputs", [None, {"choice": ["red wine", "blue"]}])
def test_streamed_columns_join_to_the_whole(client, echo, outputs):
    body = {"prompt": ["hello", TEXT], "max_tokens": 9, "logprobs": 2, "echo": echo}
    body["structured_outputs"] = outputs
    whole, pieces = client.ask(**body)["choices"][1], client.pieces(1, **body)
    assert_aligned(whole)
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for name in ("tokens", "token_ids", "text_offset", "token_logprobs"):
        joined = [each for piece in pieces for each in piece["logprobs"][name]]
        assert joined == approx(whole["logprobs"][name], abs=1e-4)
    assert [p["finish_reason"] for p in pieces if p["finish_reason"]] == [whole["finish_reason"]]


def test_text_gets_one_bos_and_token_ids_get_none(bos_client, sentencepiece_model):
    tokenizer = sentencepiece_model.mlx_tokenizer
    ids = tokenizer.encode("hello world", add_special_tokens=False)
    text = bos_client.choice(prompt="hello world", **SCORING)
    assert text["text"].startswith("hello world")
    assert text["logprobs"]["token_ids"][:-1] == [tokenizer.bos_token_id, *ids]
    assert_aligned(text)
    for given in (ids, [tokenizer.bos_token_id, *ids]):
        columns = bos_client.choice(prompt=given, **SCORING)["logprobs"]
        expected = [token.logprob for token in sentencepiece_model.score(given).tokens]
        assert columns["token_ids"][:-1] == given
        assert columns["token_logprobs"][:-1] == approx(expected, abs=1e-4)
    assert text["logprobs"]["token_logprobs"] == approx(columns["token_logprobs"], abs=1e-4)


def test_tokens_with_one_spelling_keep_their_own_values(bos_client, sentencepiece_model):
    twins = sentencepiece_model.mlx_tokenizer.convert_tokens_to_ids(["A", "<0x41>"])
    table = tiny.reference_logprobs(sentencepiece_model, [1, 22172])
    body = {"prompt": [1, 22172], "max_tokens": 1, "logprobs": 5}
    for picked in twins:
        fields = {"structured_outputs": {"regex": "[AB]"}, "logit_bias": {picked: 100}}
        columns = bos_client.choice(**body, **fields)["logprobs"]
        (other,) = set(twins) - {picked}
        top = columns["top_logprobs"][0]
        assert [top["A"], top[f"token_id:{other}"]] == approx(table[1, [picked, other]], abs=1e-4)


def test_a_token_that_spans_the_prompts_end_is_not_repeated():
    with served_toy({":": {" red": 0.7, " blue": 0.1}, "*": {"<end>": 0.9}}) as client:
        outputs = {"choice": ["red", "blue"]}
        choice = client.choice(prompt="Colour: ", structured_outputs=outputs, echo=True, logprobs=2)
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Colour: "}]
        chat = client.choice(messages=messages, structured_outputs=outputs, logprobs=True)
    assert choice["text"] == "Colour: red"
    assert_aligned(choice)
    assert_spelt(chat["logprobs"]["content"], "red")


def test_prompt_logprobs_as_vllm_gives_them(client, model):
    ids = model.mlx_tokenizer.encode(TEXT)
    choice = client.choice(prompt=TEXT, prompt_logprobs=2, max_tokens=1)
    table = tiny.reference_logprobs(model, ids)
    first, *rest = choice["prompt_logprobs"]
    assert (first, choice["prompt_token_ids"], choice["logprobs"]) == (None, ids, None)
    for token, listed, row in zip(ids[1:], rest, table[:-1], strict=True):
        order = np.argsort(-row).tolist()
        assert list(map(int, listed)) == list(dict.fromkeys([token, *order[:2]]))
        for id_, entry in listed.items():
            assert entry["logprob"] == approx(row[int(id_)], abs=1e-4)
            lead = row - row[int(id_)]  # Rounding may swap tokens that are nearly tied.
            assert (lead > 1e-3).sum() < entry["rank"] <= (lead > -1e-3).sum()
    assert rest[0][str(ids[1])]["decoded_token"] == model.mlx_tokenizer.decode(ids[1:2])


def test_the_end_of_the_context():
    with served_toy({"*": {"a": 0.9}}, context_length=8) as client:
        choice = client.choice(prompt="a" * 5, max_tokens=100)
        assert (choice["text"], choice["finish_reason"]) == ("aaa", "length")
        assert client.choice(prompt="a" * 8, **SCORING | {"max_tokens": 0})["text"] == "a" * 8
        for prompt in ("a" * 8, "a" * 1_000_000, [11] * 9):
            assert client.refusal(prompt=prompt, **SCORING)["code"] == "context_length_exceeded"
        # Found in the loop, yet before the stream has begun.
        fields = {"structured_outputs": {"choice": ["b", "c" * 9]}, "stream": True}
        assert client.refusal(prompt="a", **fields)["code"] == "context_length_exceeded"


def test_tokeniser_routes(bos_client):
    def tokens(text, **fields):
        return http.post("/tokenize", json={"prompt": text, **fields}).json()["tokens"]

    http = bos_client.http
    info = http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "</s>")
    assert tokens("</s>", add_special_tokens=False) == [2]
    assert tokens("", add_special_tokens=False) == []
    plain = tokens(TEXT, add_special_tokens=False)
    assert tokens(TEXT) == [1, *plain]
    assert http.post("/detokenize", json={"tokens": plain}).json() == {"prompt": TEXT}
    assert "-1" in error_in(http.post("/detokenize", json={"tokens": [-1]}), 400)["message"]

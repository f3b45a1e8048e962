"""/v1/rerank."""

import cohere
import pytest
import tiny
from pytest import approx
from serving import error_in, served

QUERY = "the quick brown fox"
DOCUMENTS = ["a lazy dog", "the fox jumps", "red and blue", "over"]


def rerank(client, **body):
    return client.http.post("/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS} | body)


def test_a_score_is_how_much_likelier_the_query_makes_the_document(client, model):
    def logprob(query, document):
        context, tokens = tiny.chat_tokens(model, query), model.mlx_tokenizer.encode(document)
        table = tiny.reference_logprobs(model, context + tokens)
        return sum(table[at, token] for at, token in enumerate(tokens, len(context) - 1))

    gains = [logprob(QUERY, it) - logprob("", it) for it in DOCUMENTS]
    scores = [0.5 + 0.5 * gain / (5 + abs(gain)) for gain in gains]
    best = sorted(range(4), key=lambda index: -scores[index])[:3]
    ask = {"model": "any", "query": QUERY, "documents": DOCUMENTS, "top_n": 3}
    for kind in (cohere.ClientV2, cohere.Client):
        results = kind("unused", base_url=client.url).rerank(**ask).results
        assert [each.index for each in results] == best
        assert [it.relevance_score for it in results] == approx([scores[i] for i in best], abs=1e-3)
    assert results[0].document.text == DOCUMENTS[best[0]]


def test_the_query_is_read_once(monkeypatch):
    model, fed = tiny.model(), []
    model.max_batch_size = 2
    kind = type(model.model.model)
    forward = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda s, x, *a, **k: fed.append(x.size) or forward(s, x, *a, **k)
    )
    with served(model) as client:
        assert len(rerank(client, query="7" * 600).json()["results"]) == 4
    assert 600 < sum(fed) < 1200


def test_documents_that_are_empty_long_or_records(client):
    records = [{"title": "fox", "id": 7}, {"title": ""}]
    first, last = rerank(client, documents=records, rank_fields=["title"]).json()["results"]
    assert (first["document"], last["relevance_score"]) == (records[0], 0)
    assert rerank(client, documents=[]).json()["results"] == []
    long = ["fox", "7" * 3000]
    assert error_in(rerank(client, documents=long), 400)["param"] == "documents[1]"
    assert rerank(client, documents=long, max_tokens_per_doc=9).status_code == 200


@pytest.mark.real_model
def test_a_small_model_finds_the_passage(smollm):
    documents = ["Bananas are rich in potassium.", "The Amazon carries the most water."]
    with served(smollm) as client:
        best, other = rerank(client, query="largest river", documents=documents).json()["results"]
    assert best["index"] == 1 and best["relevance_score"] > 0.5 > other["relevance_score"]

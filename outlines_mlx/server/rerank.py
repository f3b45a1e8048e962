"""`/v1/rerank`, in the shape that Cohere's clients, llama.cpp and vLLM share."""

import functools
import secrets
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from ..chat.control import check_text
from ..chat.prompts import Prompt, PromptEncoder
from ..engine.protocol import Request
from ..options import Options
from ..policies.relevance import relevance, token_logprobs
from . import limits
from .backend import Backend
from .bodies import Body, Unused
from .errors import ApiError, blaming
from .figures import Json


def _as_document(given: object) -> object:
    return {"text": given} if isinstance(given, str) else given


Document = Annotated[dict[str, Any], BeforeValidator(_as_document)]


class RerankBody(Body):
    model: str | None = None
    query: str = Field(pattern=r"\S")
    documents: list[Document] = Field(max_length=limits.DOCUMENTS, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 is vLLM's way to ask for all.
    return_documents: bool = True
    rank_fields: list[str] = Field(["text"], min_length=1, fail_fast=True)
    max_tokens_per_doc: int | None = Field(None, ge=1)
    priority: Unused = None
    user: Unused = None

    def text_at(self, index: int) -> str:
        document, param = self.documents[index], f"documents[{index}]"
        texts = [str(it) for it in map(document.get, self.rank_fields) if it is not None]
        if not texts:
            raise ApiError(f"{param} has none of the rank_fields {self.rank_fields}", param)
        return "\n".join(texts)


class RerankReply:
    """Making one tokenises. Run its `setup`, which reads the query, and then its `requests`."""

    def __init__(self, backend: Backend, body: RerankBody) -> None:
        self._body, self._name, encoder = body, backend.name, backend.encoder
        with blaming("query"):
            asked, blank = _prompt(encoder, body.query), _prompt(encoder, "")
            backend.check_fits(len(asked.tokens), is_answered=True)
        documents = []
        for index in range(len(body.documents)):
            text = body.text_at(index).strip()
            with blaming(f"documents[{index}]"):
                if most := body.max_tokens_per_doc:
                    text = text[: most * encoder.vocabulary.longest]
                encoder.check_size("the document", text)
                spelt = check_text(asked.lead + text if text else "").encode()
                documents.append(encoder.vocabulary.encode(spelt)[:most])
                length = len(asked.tokens) + len(documents[-1])
                encoder.check_fits("max_tokens_per_doc would cut it; with the query it", length)
        self.tokens = len(asked.tokens) + sum(map(len, documents))
        self.setup: list[Request] = [functools.partial(token_logprobs, asked.tokens, [0])]
        self.requests: list[Request] = [
            functools.partial(token_logprobs, prompt.tokens, document)
            for prompt in (asked, blank)
            for document in documents
        ]

    def whole(self, logprobs: list[np.ndarray]) -> Json:
        count = len(self._body.documents)
        scores = list(map(relevance, logprobs[:count], logprobs[count:]))
        body, results = self._body, []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
            result: Json = {"index": index, "relevance_score": scores[index]}
            if body.return_documents:
                result["document"] = body.documents[index]
            results.append(result)
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "model": self._name,
            "results": results[: body.top_n or None],
            "usage": {"prompt_tokens": self.tokens, "total_tokens": self.tokens},
        }


def _prompt(encoder: PromptEncoder, query: str) -> Prompt:
    """What a document is the answer to."""
    if encoder.template.exists:
        return encoder.encode([{"role": "user", "content": query}], Options())
    encoder.check_size("the query", query)
    text = encoder.control.guarded(f"Question: {query}".rstrip() + "\nAnswer:")
    return Prompt(encoder.encode_rendered(text), lead=" ")

"""Extract a record, and flag the fields that a person should check."""

import sys
from typing import Literal

import outlines
from pydantic import BaseModel, Field

import outlines_mlx


class Ticket(BaseModel):
    customer_name: str = Field(max_length=24)
    category: Literal["billing", "shipping", "hardware", "software"]
    wants_refund: bool
    order_number: int = Field(ge=0, le=99999)


model = outlines_mlx.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
email = "Hi, I'm Dana Reyes. Order 48213 arrived with a cracked screen and I want my money back."

extract = outlines.generate.json(model, Ticket)
result = extract.complete(f"Extract a support ticket as JSON: {email}", top_logprobs=5)

for name, value in result.value:
    probability = result.fields[f"/{name}"].probability
    print(f"{name:14} {value!r:14} {probability:4.0%}{'  check this' if probability < 0.6 else ''}")

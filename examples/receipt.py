"""Draw a receipt with one smudged line, read it, and flag the fields that a person should check.

It needs the extra `vision`.
"""

import sys
from typing import Literal

from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pydantic import BaseModel, Field

import outlines_mlx


class Receipt(BaseModel):
    shop: str = Field(max_length=24)
    date: str = Field(pattern=r"^\d{4}-\d{2}-\d{2}$")
    total: str = Field(pattern=r"^\d{1,4}\.\d{2}$")
    paid_by: Literal["cash", "card"]


picture = Image.new("RGB", (420, 420), "white")
lines = [
    "CORNER BAKERY",
    "Date 2024-03-18",
    "Bread  4.20",
    "Cake  8.30",
    "TOTAL 12.50",
    "Paid by card",
]
for number, line in enumerate(lines):
    ImageDraw.Draw(picture).text((40, 30 + 60 * number), line, "black", ImageFont.load_default(36))
date = (125, 85, 380, 135)
picture.paste(picture.crop(date).filter(ImageFilter.GaussianBlur(9)), date)

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
model = outlines_mlx.load(name, vision={"do_image_splitting": False})  # One tile is quicker.
result = model.complete([picture, "Read the receipt as JSON."], Receipt)

for name, value in result.value:
    confidence = result.fields[f"/{name}"].confidence
    print(f"{name:8} {value!r:18} {confidence:4.0%}{'  check this' if confidence < 0.5 else ''}")

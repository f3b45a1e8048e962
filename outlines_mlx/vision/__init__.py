"""Vision-language models, through mlx-vlm. No other package imports it.

`patches` turns a picture into tokens that stand for its embeddings, and `network` feeds those to
the language model. The scheduler sees only tokens, so all that works on text works on pictures.
`check` holds the result to mlx-vlm's own, before a model is given its first picture.
"""

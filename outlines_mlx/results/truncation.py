"""Why constrained output ran out of tokens, and what would help."""

from collections.abc import Sequence

from .tokens import Token

# A loop is a run of tokens that is written this often in a row, and fills this many tokens.
_FEWEST_ROUNDS, _FEWEST_TOKENS = 3, 8
_LONGEST_ROUND = 256


def why_cut_short(tokens: Sequence[Token]) -> str:
    opening = f"the output was cut short after {len(tokens)} tokens"
    if (loop := repeated_ending(tokens)) is not None:
        return (
            f"{opening}, while it was repeating {loop[-40:]!r}; more tokens are unlikely to help: "
            'pass repetition_penalty, frequency_penalty or presence_penalty, or on_limit="close"'
        )
    ending = "".join(token.text for token in tokens[-40:])[-40:]
    return f'{opening}, at {ending!r}; raise max_tokens or pass on_limit="close"'


def repeated_ending(tokens: Sequence[Token]) -> str | None:
    """The text of one round, if `tokens` end in a loop that the mask did not force."""
    ids = [token.id for token in tokens]
    for size in range(1, _LONGEST_ROUND + 1):
        span = max(_FEWEST_ROUNDS * size, _FEWEST_TOKENS)
        if span <= len(ids) and ids[-span:-size] == ids[size - span :]:
            is_forced = all(token.forced for token in tokens[-size:])
            return None if is_forced else "".join(token.text for token in tokens[-size:])
    return None

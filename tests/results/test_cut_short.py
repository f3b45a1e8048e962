"""What results say when a mask or the limit has cut the model off."""

import pytest
import tiny
from outlines.types import Regex
from schema_helpers import object_of

import outlines_mlx
from outlines_mlx import TruncatedError

STRING = {"type": "string"}


@pytest.mark.parametrize(("after_quote", "is_cut_off"), [("no", True), ("}", False)])
def test_a_string_shows_that_its_closing_quote_was_meant_to_open_a_quotation(
    after_quote, is_cut_off
):
    table = {":": {' "': 0.99}, ' "': {"said": 0.99}, "said": {'"': 0.99}, '"': {after_quote: 0.99}}
    result = tiny.toy(table).complete("?", object_of(t=STRING))
    field = result.fields["/t"]
    assert field.value == "said" and field.probability > 0.9
    assert field.min_allowed_mass < 1e-3 if is_cut_off else field.min_allowed_mass > 0.9
    assert outlines_mlx.from_dict(result.to_dict()).fields["/t"] == field


def test_the_error_says_when_the_output_was_repeating_itself():
    model = tiny.toy({"[": {'"a': 0.9}, '"a': {'", ': 0.9}, '", ': {'"a': 0.9}})
    result = model.complete("?", {"type": "array", "items": STRING}, max_tokens=21)
    with pytest.raises(TruncatedError, match=r"""repeating '"a", '.*repetition_penalty"""):
        _ = result.value


@pytest.mark.parametrize("pattern", ["[a-z]{99}", "q{99}[ab]"])
def test_the_error_advises_more_tokens_if_the_model_chose_no_loop(model, pattern):
    result = model.complete("?", Regex(pattern), max_tokens=30, temperature=2.0, seed=0)
    with pytest.raises(TruncatedError, match="raise max_tokens"):
        _ = result.value

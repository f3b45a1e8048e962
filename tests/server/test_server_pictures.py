"""Pictures in the results of tools, and large ones."""

import base64
import io

import pytest
import tiny_vision
from serving import HELLO, error_in, served

import outlines_mlx
from outlines_mlx.server import limits


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tiny_vision.save_checkpoint(tmp_path_factory.mktemp("qwen2_vl"), "qwen2_vl")
    with served(outlines_mlx.load(folder, vision=True)) as client:
        yield client


def photo(size=0):
    """A PNG file, which may have anything after its end."""
    tiny_vision.picture(0).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue().ljust(size, b"\0")).decode()


def test_a_results_picture_reaches_the_model_in_both_formats(seeing):
    def by_items(output):
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        items = [*HELLO, call, {"type": "function_call_output", "call_id": "1", "output": output}]
        body = {"input": items, "max_output_tokens": 1}
        return seeing.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]

    source = {"type": "base64", "media_type": "image/png", "data": photo()}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "image", "source": source}],
    }
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    turns = [
        *HELLO,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    counted = seeing.http.post("/v1/messages/count_tokens", json={"messages": turns}).json()
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{photo(4 << 20)}"}
    assert counted["input_tokens"] == by_items([part]) > by_items("")


def test_text_keeps_its_limit_beside_pictures(seeing):
    said = [{"role": "user", "content": "a " * (limits.BODY_BYTES // 2)}]
    assert error_in(seeing.post(messages=said), 413)

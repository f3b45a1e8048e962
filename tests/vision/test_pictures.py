import base64
import io
import json
import subprocess
import sys

import hub
import mlx.core as mx
import mlx_vlm
import numpy as np
import openai
import outlines
import pytest
import tiny_vision
from PIL import Image, ImageDraw, ImageFont
from tiny_vision import assert_as_mlx_vlm, picture

import outlines_mlx
from outlines_mlx import PromptError, Quote, pictures
from outlines_mlx.cli import main
from outlines_mlx.engine import device
from outlines_mlx.questions import Choice, Predicate
from outlines_mlx.server import Server

COLOURS = ["red", "green", "blue fox"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save_checkpoint(tmp_path_factory.mktemp("qwen2_vl"), "qwen2_vl")


@pytest.fixture(scope="module")
def seeing(folder):
    return outlines_mlx.load(folder, vision=True)


def test_a_picture_is_encoded_once_and_known_by_its_content(seeing, monkeypatch):
    seeing.render(picture(9), tokenize=True)  # The first picture sets off the check.
    tower, calls = seeing.model.encoder["vision_tower"], []
    call = type(tower).__call__
    monkeypatch.setattr(type(tower), "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    questions = {"colour": Choice("Which colour?", COLOURS), "dog": Predicate("A dog?")}
    first = seeing.decide(picture(10), questions)
    again = seeing.decide([outlines.inputs.Image(picture(10))], {"dog": questions["dog"]})
    assert len(calls) == 1 and again.usage.cached_tokens > 12
    assert again["dog"].probabilities == pytest.approx(first["dog"].probabilities, abs=1e-4)
    other = seeing.decide(picture(11), questions)
    assert len(calls) == 2 and abs(other["dog"].confidence - first["dog"].confidence) > 1e-3


@pytest.mark.fails_passes
def test_an_encoding_that_failed_is_not_kept(seeing, monkeypatch):
    prompt, tower, wait = [picture(12), "Hi"], type(seeing.model.encoder["vision_tower"]), mx.eval
    want = seeing.complete(prompt, max_tokens=2).logprob
    call = tower.__call__

    def failing(*arrays):
        monkeypatch.undo()
        wait(*arrays)
        raise RuntimeError("[METAL] Command buffer execution failed")

    def spoiling(*args, **kwargs):
        monkeypatch.setattr(mx, "eval", failing)
        return 0 * call(*args, **kwargs)

    with pytest.raises(RuntimeError), device.locked():  # So the picture is encoded anew.
        raise RuntimeError
    monkeypatch.setattr(tower, "__call__", spoiling)
    with pytest.raises(RuntimeError, match="METAL"):
        seeing.complete(prompt, max_tokens=2)
    assert seeing.complete(prompt, max_tokens=2).logprob == pytest.approx(want, abs=1e-4)


def test_few_pictures_wait_as_pixels(seeing):
    prompts = [seeing.render(picture(100 + number), tokenize=True) for number in range(20)]
    seen = {token.picture for tokens in prompts for token in tokens if type(token) is not int}
    assert len(seen) == 20 and sum(bool(each._inputs) for each in seen) == 8


def test_a_decider_learns_from_pictures(seeing):
    def swatch(number):
        return Image.new("RGB", (16, 16), (200, number, 0) if number % 2 else (0, number, 200))

    inputs, truths = [*map(swatch, range(40))], [bool(n % 2) for n in range(40)]
    decider = seeing.fit(inputs, {"red": Predicate("Is it red?")}, truths, max_error=0.2)
    assert [it["red"].value for it in decider.decide_batch(map(swatch, [51, 52]))] == [True, False]


def as_url(image, format="PNG", **settings):
    image.save(data := io.BytesIO(), format, **settings)
    return f"data:image/{format.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def test_every_way_to_pass_a_picture_gives_the_same_prompt(seeing):
    image, exif = picture(3), Image.Exif()
    exif[0x0112] = 6  # The camera was turned.
    turned = as_url(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    wrapped = outlines.inputs.Image(image)
    want = seeing.render(["Hi", image], tokenize=True)
    for content in [
        ["Hi", wrapped],
        [{"type": "text", "text": "Hi"}, {"type": "image", "image": wrapped}],
        ["Hi", {"type": "image_url", "image_url": {"url": turned}}],
        ["Hi", image.convert("RGBA")],
    ]:
        chat = outlines.inputs.Chat([{"role": "user", "content": content}])
        assert seeing.render(chat, tokenize=True) == want
    assert seeing.render(["Hi", picture(4)], tokenize=True) != want
    assert "Hi<|vision_start|><|image_pad|><|vision_end|>" in seeing.render(["Hi", image])
    answer = outlines.generate.choice(seeing, COLOURS)(["Hi", wrapped])
    assert answer == seeing(["Hi", wrapped], outlines.types.Choice(COLOURS)) in COLOURS


def test_a_picture_may_stand_alone(seeing):
    part, asked = {"type": "image", "image": as_url(picture(3))}, {"dog": Predicate("A dog?")}
    want = seeing.render([picture(3)], tokenize=True)
    for prompt in part, *([{"role": "user", "content": it}] for it in (picture(3), (part,))):
        assert seeing.render(prompt, tokenize=True) == want
    assert seeing.render_questions(part, asked) == seeing.render_questions(picture(3), asked)
    assert "cat.png" in str(seeing.render_questions(part | {"image": "cat.png", "id": 1}, asked))


def test_the_levels_of_deep_and_damaged_files():
    grey = Image.fromarray(np.array([[0x8080, 0x0080, 0xFFFF]], np.uint16))

    def levels(image):
        return np.asarray(image.image)[0, :, 0].tolist()

    assert levels(pictures.Picture(grey.convert("I"))) == [128, 0, 255]
    assert levels(pictures.Picture.from_url(as_url(grey, transparency=0x0080))) == [128, 255, 255]
    assert levels(pictures.Picture.from_url(as_url(grey, exif=b"II*\0\x08"))) == [128, 0, 255]


def test_quotes_beside_a_picture_need_a_source(seeing):
    with pytest.raises(PromptError, match="not to what a picture shows"):
        seeing.search(["red", picture(0), "fox"], Quote, k=5)
    ranking = seeing.search(["red", picture(0), "fox"], Quote, k=5, source="red\nfox")
    assert {each.value for each in ranking} == {"red", "fox", "red\nfox", "red fox"}


def test_what_is_refused(seeing, model, checkpoint, monkeypatch, tmp_path):
    picture(0).save(path := tmp_path / "it.png")
    with Image.open(path) as closed:
        pass
    for tokenize in False, True:
        with pytest.raises(PromptError, match="a rendered prompt loses its pictures"):
            seeing.complete(seeing.render([picture(0), "Hi"], tokenize=tokenize))
    with pytest.raises(PromptError, match="load one that does with vision=True"):
        model.complete(["Hi", picture(0)])
    with pytest.raises(outlines_mlx.LoadError, match="it is a text model"):
        outlines_mlx.load(checkpoint, vision=True)
    film = as_url(picture(0), "GIF", save_all=True, append_images=[picture(1)])
    for part, message in [
        ({"type": "image", "image": film}, "several pages or frames"),
        (closed, "closed before it was read"),
        (path, "a path is no prompt"),
        (Image.new("F", (8, 8)), "floats"),
        ({"type": "image", "image": np.zeros((8, 8))}, "holds no picture"),
        (Image.new("1", (9000, 9000)), "scale it down"),
        ({"type": "image_url", "image_url": {"url": "picture.png"}}, "never fetched"),
        ({"type": "image", "image": "data:image/png;base64,aGk="}, "none of JPEG"),
        ({"type": "image", "image": as_url(picture(0))[:-600]}, "damaged|cannot be read"),
    ]:
        with pytest.raises(PromptError, match=message):
            seeing.complete(["Hi", part])
    with pytest.raises(PromptError, match="at most 16 pictures"):
        seeing.complete([{"role": "user", "content": [picture(0)]}] * 17)
    monkeypatch.setattr(pictures, "MOST_PIXELS", 1000)
    with pytest.raises(PromptError, match="scale"):
        seeing.complete([picture(0), picture(1)])
    monkeypatch.undo()
    assert seeing.complete([picture(0), "<|image_pad|>"], max_tokens=1).tokens


def test_without_the_extra_the_error_says_what_to_install(checkpoint):
    script = "import sys, outlines_mlx; sys.modules['mlx_vlm'] = None\n"
    script += "outlines_mlx.load(sys.argv[1], vision=True)"
    done = subprocess.run(
        [sys.executable, "-c", script, checkpoint], capture_output=True, text=True
    )
    assert "install the extra outlines-mlx[vision]" in done.stderr


def test_the_command_line(seeing, folder, tmp_path, capsys):
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "rows.csv").write_text("photo\n0.png\n~lost.png\n1.png\n")
    choice = ["choice", "--model", str(folder), "--choice", "red", "--choice", "green"]
    want = [seeing.rank([picture(n), "Which?"], ["red", "green"]).best.logprob for n in range(2)]

    assert main([*choice, "Which?", "--image", str(tmp_path / "0.png"), "--json"]) == 0
    printed = outlines_mlx.from_dict(json.loads(capsys.readouterr().out))
    assert printed.best.logprob == pytest.approx(want[0], abs=1e-3)
    job = ["--input", str(tmp_path / "rows.csv"), "--output", str(tmp_path / "out.jsonl")]
    assert main([*choice, *job, "--image-column", "photo", "--template", "Which?"]) == 3
    first, lost, last = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert "lost.png cannot be read" in lost["error"]
    got = [outlines_mlx.from_dict(each["result"]).best.logprob for each in (first, last)]
    assert got == pytest.approx(want, abs=1e-3)


def test_the_server_takes_data_urls_and_nothing_else(seeing, tmp_path):
    picture(0).save(path := tmp_path / "it.png")
    want = seeing.complete([picture(0), "Hi"], max_tokens=4).text
    dog = seeing.decide([picture(0), "Hi"], {"it": Predicate("A dog?")})["it"].probabilities[True]

    with Server(seeing, port=0, log_level="error").in_background() as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)

        def chat(*addresses):
            content = [{"type": "image_url", "image_url": {"url": it}} for it in addresses]
            messages = [{"role": "user", "content": [*content, {"type": "text", "text": "Hi"}]}]
            options = {"model": "it", "max_tokens": 4, "temperature": 0}
            return client.chat.completions.create(messages=messages, **options)

        assert chat(as_url(picture(0))).choices[0].message.content == want
        parts = [{"type": "input_image", "image_url": as_url(picture(0)), "detail": "auto"}]
        items = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "Hi"}]}]
        reply = client.responses.create(model="it", input=items, max_output_tokens=4, temperature=0)
        assert reply.output_text == want
        asked = [{"type": "predicate", "instructions": "A dog?"}]
        (answer,) = client.decisions.create(model="it", input=items, questions=asked).answers
        assert answer.probability == pytest.approx(dog, abs=1e-3)
        for address in str(path), path.as_uri(), f"{url}/health":
            with pytest.raises(openai.BadRequestError, match="never fetched"):
                chat(address)
        with pytest.raises(openai.BadRequestError, match="at most 16 pictures"):
            chat(*[as_url(picture(0))] * 40)


@pytest.mark.real_model
def test_smolvlm_reads_two_totals_as_mlx_vlm_does():
    name, settings = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    model, own = hub.load(name, dtype="float32", vision=settings), mlx_vlm.load(name)
    own[0].set_dtype(mx.float32)
    own[1].image_processor.do_image_splitting = False

    def receipt(total):
        image = Image.new("RGB", (384, 384), "white")
        ImageDraw.Draw(image).text((30, 160), f"TOTAL {total}", "black", ImageFont.load_default(48))
        return [image, "What is the total?"]

    rows = [receipt("42.50"), receipt("17.95")]
    results = model.complete_batch(rows, outlines.types.Regex(r"[0-9]{1,3}\.[0-9]{2}"))
    assert [each.text for each in results] == ["42.50", "17.95"]
    assert results[0].usage.prompt_tokens < 100
    assert_as_mlx_vlm(own, rows[1], model.complete(rows[1], max_tokens=8), 2e-3)

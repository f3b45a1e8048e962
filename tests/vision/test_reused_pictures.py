"""An iterator may reuse or close the picture that it has yielded."""

import pytest
import tiny_vision
from PIL import Image, ImageSequence

import outlines_mlx
from outlines_mlx.questions import Predicate

QUESTIONS = {"signed": Predicate("Is it signed?")}


def test_each_page_of_a_scan_gets_its_own_answer(tmp_path):
    model = outlines_mlx.load(tiny_vision.save_checkpoint(tmp_path, "qwen2_vl"), vision=True)
    pages = [Image.new("RGB", (24, 24), colour) for colour in ("red", "white", "black")]
    pages[0].save(tmp_path / "scan.tiff", save_all=True, append_images=pages[1:])

    def closed():
        for page in pages:
            page.save(tmp_path / "page.png")
            with Image.open(tmp_path / "page.png") as image:
                yield image

    def overwritten():
        for page in pages:
            page.save(tmp_path / "page.png")
            yield {"type": "image", "image": tmp_path / "page.png"}

    def shares(decisions):
        return [each["signed"].probabilities[True] for each in decisions]

    expected = shares(model.decide(page, QUESTIONS) for page in pages)
    assert len({round(each, 3) for each in expected}) == 3
    with Image.open(tmp_path / "scan.tiff") as scan:
        for rows in (ImageSequence.Iterator(scan), closed(), overwritten()):
            assert shares(model.iter_decide(rows, QUESTIONS)) == pytest.approx(expected, abs=1e-4)

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from ismt.errors import UserError
from ismt.report.page import write_report

MARKUP = "</title></svg><script>document.body.remove()</script>\"'$x^$ {{7*7}} é猫"
PICTURE_COLOR = (200, 30, 120)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def find(self, tag):
        return [attrs for each, attrs in self.elements if each == tag]


def report(*runs):
    output = runs[0] / "report.html"
    write_report(list(runs), output)
    return Page(output.read_text(encoding="utf-8"))


def watch(folder, image, name="photo.png", steps=(100, 200, 300)):
    """Give a run the history of one image, whose box moves with the step."""
    with (folder / "pseudo_label_history.jsonl").open("a") as history:
        for step in steps:
            record = {"iteration": step, "key": name, "name": name, "file_name": str(image)}
            print(json.dumps(record | {"labels": [[step, 10, step + 50, 90, 0.95, 0]]}), file=history)


@pytest.fixture
def image(tmp_path):
    Image.new("RGB", (1200, 800), PICTURE_COLOR).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def chromium(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,2600"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""

    def open_page(page):
        """The page as the browser parsed it, and as it drew it."""
        shot = tmp_path / "shot.png"
        command = [program, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={shot}"]
        done = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=120)
        return Page(done.stdout.decode()), np.asarray(Image.open(shot).convert("RGB"))

    return open_page


def test_a_browser_shows_names_as_text_and_every_frames_picture(make_run, image, chromium):
    folder = make_run(
        "<b>run",
        data={"classes": [MARKUP], "test_boxes": {MARKUP: 50}, "notes": [f"Skipped {MARKUP}"]},
        burn_in={"AP": 20.0, f"AP-{MARKUP}": 20.0},
        final={"AP": 5.0, f"AP-{MARKUP}": 5.0},
    )
    watch(folder, image, name=f"{MARKUP}.png")
    write_report([folder], folder / "report.html")
    image.unlink()
    page, pixels = chromium(folder / "report.html")
    assert page.find("script") == []
    for text in ("<b>run", f'The class "{MARKUP}"', f"{MARKUP}.png", f"{MARKUP} 0.95", f"Skipped {MARKUP}"):
        assert text in page.text
    in_picture = (np.abs(pixels - np.array(PICTURE_COLOR)).max(axis=2) < 6).sum(axis=0) > 50
    assert np.count_nonzero(np.diff(in_picture.astype(int)) == 1) == 3


def test_the_page_refers_to_nothing_outside_itself(make_run, image):
    folder = make_run()
    watch(folder, image)
    links = [attrs[key] for _, attrs in report(folder).elements for key in ("href", "src") if key in attrs]
    assert [link[:5] for link in links] == ["data:", "#pict", "#pict"]


def test_frames_span_the_run_in_the_originals_pixels(make_run, image):
    folder = make_run()
    watch(folder, image, steps=[100, 200, 300, 200, 300, 400, 500, 600, 700])
    page = report(folder)
    assert [rect["x"] for rect in page.find("rect") if "x" in rect] == ["100", "300", "500", "700"]
    assert [svg["viewbox"] for svg in page.find("svg")].count("0 0 1200 800") == 4


def test_a_moved_image_leaves_its_boxes(make_run, tmp_path):
    folder = make_run()
    watch(folder, tmp_path / "gone.png")
    page = report(folder)
    assert "The image has moved" in page.text
    assert "cat 0.95" in page.text


def test_a_run_that_has_only_its_config(make_run):
    folder = make_run()
    for name in ("run.json", "metrics.json", "results.json"):
        (folder / name).unlink()
    assert "step 0 of 300" in report(folder).text
    assert sorted(path.name for path in folder.iterdir()) == ["config.yaml", "report.html"]


def test_runs_side_by_side_are_told_apart_and_judged(make_run):
    first, second = make_run("a/run"), make_run("b/run", final=None, data={"classes": ["bird"]})
    make_run("a/run/twin", twin=True, final=21.0)
    page = report(first, second)
    assert "a/run The unlabeled images added 4.0 AP" in page.text
    assert "b/run What the unlabeled images added is not known" in page.text
    assert "bird" in page.text
    # AP 20 at step 100 and 25 at step 300, on a plot of 290 by 150 that spans 300 steps and 25 AP.
    assert page.find("polyline")[0]["points"].split() == ["96.7,-120.0", "290.0,-150.0"]


@pytest.mark.parametrize("output", ["run", "run/config.yaml/report.html"])
def test_an_output_that_cannot_be_written_is_named_and_leaves_nothing(output, make_run, tmp_path):
    folder = make_run()
    with pytest.raises(UserError, match="cannot be written"):
        write_report([folder], tmp_path / output)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_file_of_another_kind_is_not_replaced(make_run):
    folder = make_run()
    with pytest.raises(UserError, match=r"must end in \.html"):
        write_report([folder], folder / "results.json")
    assert (folder / "results.json").read_text().startswith("{")

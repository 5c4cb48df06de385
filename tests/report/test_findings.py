import subprocess
import sys

import pytest

from ismt.report.findings import findings


def test_a_healthy_run_has_none(make_run):
    assert findings(make_run()) == []


def test_dried_up_labels_give_the_top_score_and_the_threshold(make_run):
    folder = make_run(final=None, pseudo={"pseudo_boxes_per_image": 0.0, "pseudo/top_score": 0.62})
    ((kind, text),) = findings(folder)
    assert kind == "dried_up"
    assert "top score is 0.62, against a threshold of 0.9. Lower ISMT.SCORE_THRESHOLD" in text
    config = {"ISMT.SCORE_THRESHOLD": 0.3, "ISMT.EMPTY_BELOW": 0.7}
    ((_, text),) = findings(make_run("plus", final=None, pseudo={"pseudo_boxes_per_image": 0.0}, config=config))
    assert "Lower ISMT.EMPTY_BELOW" in text


def test_neither_burn_in_nor_a_twin_is_expected_to_have_pseudo_labels(make_run):
    none = {"pseudo_boxes_per_image": 0.0}
    assert findings(make_run("twin", twin=True, pseudo=none)) == []
    assert findings(make_run(final=None, pseudo=none, config={"ISMT.BURN_IN_ITERS": 200})) == []


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({"pseudo": {"pseudo/recall": 0.07, "pseudo/precision": 0.9}}, "only 7% of the objects"),
        ({"pseudo": {"pseudo/recall": 0.6, "pseudo/precision": 0.1}}, "Only 10% of the pseudo boxes are right, so"),
        ({"pseudo": {"pseudo/recall": 0.25, "pseudo/precision": 0.1}}, "25% of the objects. No threshold mends both"),
        ({"pseudo": {"pseudo/recall": 0.01, "pseudo/precision": 0.05}}, "1% of the objects. No threshold mends both"),
        ({"pseudo": {"pseudo_boxes_per_image": 1.0}}, "labeled images have 4.00 boxes, so missed objects"),
        ({"pseudo": {"pseudo_boxes_per_image": 9.0}}, "labeled images have 4.00 boxes, so false boxes"),
        ({"pseudo": {"pseudo/recall": 0.07}, "config": {"ISMT.BOX_RATE": 0.8}}, "raise ISMT.BOX_RATE"),
        ({"pseudo": {"pseudo/recall": 0.07}, "config": {"ISMT.EMPTY_BELOW": 0.6}}, "THRESHOLD and ISMT.EMPTY_BELOW"),
        ({"twin": True}, "overfitting"),
        ({}, "no cause"),
    ],
)
def test_a_fall_below_burn_in_names_its_likely_cause(make_run, run, cause):
    text = dict(findings(make_run(final=18.0, **run)))["below_burn_in"]
    assert "from 20.0 after burn-in to 18.0" in text
    assert cause in text


def test_a_fall_within_noise_is_not_reported(make_run):
    assert findings(make_run(final=19.1)) == []


def test_a_fall_shows_while_the_run_goes_on(make_run):
    folder = make_run(final=None)
    with (folder / "metrics.json").open("a") as log:
        log.write('{"iteration": 199, "bbox/AP": 11.0}\n')
    assert [finding.kind for finding in findings(folder)] == ["below_burn_in"]


def test_only_a_class_with_enough_test_boxes_can_collapse(make_run):
    before, after = {"AP": 20, "AP-cat": 20, "AP-dog": 20}, {"AP": 20, "AP-cat": 9, "AP-dog": 0}
    ((kind, text),) = findings(make_run(burn_in=before, final=after, pseudo={"pseudo/recall-cat": 0.02}))
    assert kind == "class_collapsed:cat"
    assert "from 20.0 after burn-in to 9.0. Its pseudo labels have 2% recall." in text
    assert findings(make_run("milder", burn_in=before, final=after | {"AP-cat": 11})) == []


@pytest.mark.parametrize(("count", "kinds"), [(0, ["no_test_images"]), (49, ["few_test_images"]), (50, [])])
def test_too_few_test_images(make_run, count, kinds):
    assert [finding.kind for finding in findings(make_run(data={"test_images": count}))] == kinds


def test_words_and_tables_need_no_heavy_library(request):
    code = "import sys, ismt.report.verdict, ismt.report.table; print({'torch', 'numpy', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=request.config.rootpath, text=True) == "set()\n"

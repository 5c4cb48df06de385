import pytest

from ismt.report.verdict import verdict

UNKNOWN = "What the unlabeled images added is not known"


@pytest.mark.parametrize(
    ("twin_ap", "expected"),
    [(22.0, "added 3.0 AP: 25.0 against the supervised twin's 22.0."), (27.5, "cost 2.5 AP"), (24.1, "no clear diff")],
)
def test_the_gain_is_measured_against_the_twin_in_the_run(make_run, twin_ap, expected):
    folder = make_run()
    make_run("run/twin", twin=True, final=twin_ap, config={"MODEL.WEIGHTS": str(folder / "model_burn_in.pth")})
    assert expected in verdict(folder)


def test_a_rise_over_burn_in_or_over_another_run_is_no_gain(make_run):
    assert verdict(make_run(burn_in=5.0), [make_run("other", final=10.0)]).startswith(UNKNOWN)


@pytest.mark.parametrize(
    ("twin", "reason"),
    [
        ({"final": None}, "has no final result"),
        ({"data": {"data_digest": {"labeled": "other", "test": "cc"}}}, "other labeled images"),
        ({"data": {"data_digest": {"labeled": "aa", "test": "other"}}}, "other test images"),
        ({"config": {"SOLVER.MAX_ITER": 200}}, "differs in SOLVER.MAX_ITER"),
        ({"config": {"MODEL.WEIGHTS": ""}}, "differs in MODEL.WEIGHTS"),
    ],
)
def test_an_unfair_twin_is_refused_with_the_reason(make_run, twin, reason):
    text = verdict(make_run(), [make_run("baseline", twin=True, **{"final": 10.0} | twin)])
    assert text.startswith(UNKNOWN)
    assert reason in text


def test_an_unfinished_run_claims_nothing(make_run):
    assert verdict(make_run(final=None), [make_run("twin", twin=True, final=1.0)]).endswith("has not finished.")


def test_the_strongest_fair_twin_counts(make_run):
    twins = [
        make_run("weak", twin=True, final=10.0),
        make_run("strong", twin=True, final=23.0, config={"SEED": 1, "ISMT.UNLABELED_WEIGHT": 0.5}),
        make_run("unfair", twin=True, final=40.0, config={"SOLVER.BASE_LR": 0.1}),
    ]
    assert "added 2.0 AP" in verdict(make_run(), twins)


def test_a_gain_on_few_test_images_carries_a_warning(make_run):
    few = {"test_images": 8}
    assert "may be chance" in verdict(make_run(data=few), [make_run("twin", twin=True, final=20.0, data=few)])

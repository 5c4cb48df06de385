import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.report.charts import MAX_POINTS, chart_groups, round_ticks
from ismt.report.run import Run


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 1e9))
def test_a_few_ticks_span_the_values(top):
    ticks = round_ticks(top)
    assert 2 <= len(ticks) <= 6
    assert ticks[0] == 0
    assert ticks[-1] >= top * (1 - 1e-6)


def test_a_long_run_is_averaged_down(make_run):
    groups = chart_groups([Run(make_run(config={"SOLVER.MAX_ITER": 20 * 2 * MAX_POINTS}))])
    (line,) = groups["training"][0].lines
    assert len(line) == MAX_POINTS
    assert line[0] == pytest.approx((30, (100 / 20 + 100 / 40) / 2))


def test_only_logged_quantities_get_a_chart(make_run):
    groups = chart_groups([Run(make_run(pseudo={"pseudo/recall": 0.4}))])
    assert [chart.title for chart in groups["pseudo_labels"]] == ["Pseudo boxes per image", "Top score", "Recall"]
    assert groups["accuracy"][0].lines == [[(100, 20.0), (300, 25.0)]]

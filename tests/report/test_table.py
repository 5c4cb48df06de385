from ismt.report.table import results_table


def cells(table):
    rows = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in table.splitlines() if line.startswith("|")]
    return [rows[0], *rows[2:]]


def test_folds_are_gathered_by_method_and_percentage(make_run):
    machine = {"SEED": 3, "MODEL.DEVICE": "cuda", "MODEL.WEIGHTS": "shared/model_burn_in.pth"}
    runs = [
        make_run("a", final=30.0, config={"ISMT.NAME": "ismt_10pct"}),
        make_run("b", final=32.0, config={"DATASETS.FOLD": 2} | machine),
        make_run("c", final=37.0, config={"DATASETS.FOLD": 3}),
        make_run("d", final=18.0, config={"DATASETS.LABELED_PERCENT": 2.0, "ISMT.NAME": "ismt_2pct"}),
        make_run("e", final=24.0, twin=True),
        make_run("stopped", final=None, config={"DATASETS.FOLD": 4}),
    ]
    table = results_table(runs)
    assert cells(table) == [
        ["Method", "2%", "10%"],
        ["ismt", "18.00 (1 fold)", "33.00 ± 3.61 (3 folds)"],  # The variance is (9 + 1 + 16) / 2.
        ["ismt twin", "", "24.00 (1 fold)"],
    ]
    assert table.endswith("stopped: unfinished, at step 200 of 300")


def test_rows_of_one_name_show_what_differs(make_run):
    runs = [
        make_run("a"),
        make_run("b", config={"ISMT.SCORE_THRESHOLD": 0.7}),
        make_run("c", config={"ISMT.NAME": "my_stac", "SOLVER.BASE_LR": 0.1}),
    ]
    names = [row[0] for row in cells(results_table(runs))[1:]]
    assert names == ["ismt (ISMT.SCORE_THRESHOLD 0.9)", "ismt (ISMT.SCORE_THRESHOLD 0.7)", "my_stac"]


def test_repeats_of_a_fold_count_as_one_fold(make_run):
    runs = [make_run("a", final=10.0), make_run("b", final=14.0, config={"SEED": 1})]
    runs += [runs[0], make_run("c", final=20.0, config={"DATASETS.FOLD": 2})]
    assert cells(results_table(runs))[1] == ["ismt", "16.00 ± 5.66 (2 folds, 3 runs)"]


def test_a_name_stays_text(make_run):
    table = results_table([make_run(config={"ISMT.NAME": "a | <b>\n*c*"})])
    assert cells(table)[1] == [r"a \| \<b\> \*c\*", "25.00 (1 fold)"]


def test_with_nothing_finished_there_is_no_table(make_run):
    assert results_table([make_run(final=None)]).startswith("No run has a final result.\n\nNot counted:")

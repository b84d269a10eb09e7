import csv

from drafthead.eval.report.sweep import (
    Point,
    as_csv,
    as_latex,
    as_markdown,
    records,
    tabulate,
    write_tables,
)


def test_the_table_has_the_settings_that_differ_then_figures_then_errors():
    points = [
        Point(0, {"seed": "1", "head": "a"}, {"speedup": 2.5, "prompts": 8}),
        Point(1, {"seed": "1", "head": "b"}, error="No such head."),
    ]
    assert tabulate(points) == [
        ["point", "head", "speedup", "prompts", "error"],
        ["0", "a", "2.500", "8", ""],
        ["1", "b", "", "", "No such head."],
    ]


def test_a_cell_that_looks_like_a_formula_stays_text_in_the_csv():
    cells = ["=1+1", " @x", "-1.5", "-1+2", 'é, "b"']
    (row,) = csv.reader(as_csv([cells]).removeprefix("\ufeff").splitlines())
    assert row == ["'=1+1", "' @x", "-1.5", "'-1+2", 'é, "b"']


def test_markup_stays_text_in_markdown_and_latex():
    rows = [["a_b"], ["<i>|50% \\x"]]
    assert as_markdown(rows) == "| a\\_b |\n|---|\n| \\<i\\>\\|50% \\\\x |\n"
    assert r"\textless{}i\textgreater{}\textbar{}50\% \textbackslash{}x \\" in as_latex(rows)


def test_a_second_sweep_in_a_folder_keeps_the_first_ones_table(tmp_path, capsys):
    for head in ("[red]x", "y"):
        write_tables([Point(0, {"head": head}), Point(1, {"head": "z"})], tmp_path)
    assert "[red]x" in capsys.readouterr().out
    assert "[red]x" in (tmp_path / "table.1.csv").read_text("utf-8")


def test_a_figure_does_not_take_the_column_of_a_setting_with_its_name():
    points = [Point(0, {"loss": "ce"}, {"loss": 2.5}), Point(1, {"loss": "kl"}, {"loss": 0.5})]
    assert tabulate(points)[0] == ["point", "loss", "measured_loss"]
    assert records(points)[1] == {"point": 1, "loss": "kl", "measured_loss": 0.5}


def test_a_logged_table_folds_no_cell(tmp_path, capsys):
    write_tables([Point(0, {"head": "long/" * 30}), Point(1, {"head": "z"})], tmp_path)
    assert "long/" * 30 in capsys.readouterr().out


def test_the_tables_have_intervals_and_parameters_and_a_summary_over_seeds(tmp_path):
    def figures(x):
        return {
            "speedup": x,
            "speedup_low": x - 1,
            "speedup_high": x + 1,
            "head_parameters": 2_500_000,
        }

    points = [
        Point(0, {"head": "a", "seed": "0"}, figures(2.0)),
        Point(1, {"head": "a", "seed": "1"}, figures(2.2)),
        Point(2, {"head": "b", "seed": "0"}, figures(3.0)),
        Point(3, {"head": "b", "seed": "1"}, error="No."),
    ]
    write_tables(points, tmp_path)
    assert "0 & a & 0 & 2.000 (1.000, 3.000) & 2.5M &" in (tmp_path / "table.tex").read_text()
    assert "0,a,0,2.000,1.000,3.000,2500000," in (tmp_path / "table.csv").read_text("utf-8")
    assert (tmp_path / "summary.csv").read_text("utf-8-sig").splitlines() == [
        "head,seeds,speedup,speedup_low,speedup_high,head_parameters",
        "a,2,2.100,0.483,3.717,2500000",  # the root of 1 + 1.2706 ** 2 is 1.617
        "b,1,3.000,2.000,4.000,2500000",
    ]


def test_the_terminal_shows_a_settings_key_as_it_is_typed(tmp_path, capsys):
    points = [Point(i, {"loss._target_": f"a.B{i}"}, {"tokens_per_step": 2.0}) for i in range(2)]
    write_tables(points, tmp_path)
    assert "loss._target_  tokens per step" in capsys.readouterr().out

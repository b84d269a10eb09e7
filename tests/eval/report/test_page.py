import base64
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from drafthead import Decoder, InputError
from drafthead.eval.evaluator import Evaluator
from drafthead.eval.report.runs import Run, best_runs, paired_runs
from drafthead.eval.report.sweep import Point
from drafthead.eval.results_format import read_results
from tests.eval.evaluating import asking, task

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

from drafthead.eval.report import figures  # noqa: E402
from drafthead.eval.report.page import write_report  # noqa: E402

VERSION_1 = Path(__file__).parents[2] / "formats/results_v1.json"
MARKUP = '<script>"&amp;</div>$\\x{$ 漢'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.addresses = set(), "", []
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def drawn_text(self):
        assert all(a.startswith("data:image/svg+xml;base64,") for a in self.addresses)
        drawings = (base64.b64decode(address.partition(",")[2]) for address in self.addresses)
        return ["".join(ElementTree.fromstring(svg).itertext()) for svg in drawings]


def test_markup_stays_text_in_the_page_and_its_figures(tiny, trained_head, tmp_path):
    prompts = [asking(f"ask {MARKUP}", category=f"{MARKUP}\0"), asking("two")]
    results = Evaluator().live(Decoder(tiny, trained_head, {"nodes": 16}), task(prompts=prompts))
    results["samples"][0]["pieces"][1] = f"piece {MARKUP}"
    results["drawn_tree"]["tokens"][0] = "<b>$^$\n"
    runs = [Run(results, {"head": f"{name} {MARKUP}"}) for name in ("first", "second")]
    write_report(runs, tmp_path, [Point(2, {}, error=f"error {MARKUP}")])
    page = Page(tmp_path)
    assert "script" not in page.tags
    assert all(f"{kind} {MARKUP}" in page.text for kind in ("ask", "piece", "second", "error"))
    *charts, tree = page.drawn_text()
    assert all(f"second {MARKUP}" in " ".join(text.split()) for text in charts)
    assert "<b>$^$\\n" in tree
    names = {"acceptance_by_depth", "acceptance_by_task", "step_ends", "time_by_phase", "tree"}
    saved = {path.name for path in (tmp_path / "figures").iterdir()}
    assert saved == {f"{name}.{suffix}" for name in names for suffix in ("pdf", "svg")}


def test_results_of_version_1_still_open_and_a_second_report_keeps_the_first(tmp_path):
    results = read_results(VERSION_1)
    (tmp_path / "report.html").write_text("earlier")
    write_report([Run(results)], tmp_path)
    page = Page(tmp_path)
    assert f"{results['tokens_per_step']:.2f}" in page.text
    assert results["answers"][0]["text"] in page.text
    assert "prose" in page.drawn_text()[1]
    assert (tmp_path / "report.1.html").read_text() == "earlier"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format_version": 2}, "version 2"),
        ({"format_version": 1}, "lacks"),
        ({}, "format_version"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "results.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_results(tmp_path)


def point(speedup, head="a", **sizes):
    results = read_results(VERSION_1) | {"speedup": speedup}
    results["tree"] |= sizes
    return Run(results, {"head": head} | {f"tree.{key}": str(n) for key, n in sizes.items()})


def test_a_sweep_of_sizes_has_a_line_for_each_head():
    runs = [point(n * gain, head, nodes=n) for head, gain in (("a", 1), ("b", 2)) for n in (16, 4)]
    lines = [bars[0].get_xydata().tolist() for bars in figures.tree_size(runs).axes[0].containers]
    assert lines == [[[4, 4], [16, 16]], [[4, 8], [16, 32]]]
    assert figures.width_by_depth(runs) is None
    assert best_runs(runs, 2) == [runs[0], runs[2]]
    assert paired_runs(runs) == [(runs[2], runs[0]), (runs[3], runs[1])]


def test_the_heat_map_has_each_width_and_depth_in_its_cell():
    runs = [point(w + d / 10, width=w, depth=d) for w, d in [(4, 1), (2, 3), (2, 1)]]
    cells = {
        text.get_position(): text.get_text() for text in figures.width_by_depth(runs).axes[0].texts
    }
    assert cells == {(0.5, 0.5): "2.10", (1.5, 0.5): "2.30", (0.5, 1.5): "4.10"}
    assert figures.tree_size(runs) is None


def test_heat_maps_share_one_colour_scale():
    sizes = [(2, 1), (2, 3), (4, 1)]
    runs = [point(gain * w * d, str(gain), width=w, depth=d) for gain in (1, 5) for w, d in sizes]
    *panels, _colour_bar = figures.width_by_depth(runs).axes
    assert [axes.collections[0].get_clim() for axes in panels] == [(2, 30)] * 2


@pytest.mark.parametrize(("arms", "drawn"), [(5, range(5)), (12, range(2, 12))])
def test_the_figure_by_task_has_every_arm_or_the_best_ten(arms, drawn):
    runs = [point(1 + arm, str(arm)) for arm in range(arms)]
    (legend,) = figures.acceptance_by_task(runs).legends
    assert [text.get_text() for text in legend.texts] == [f"head={arm}" for arm in drawn]

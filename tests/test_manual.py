import re

import pytest

import drafthead
from tests.helpers import REAL_MODEL, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    text = page.read_text()
    assert text.startswith("# ")
    for name, heading in re.findall(r"\]\(([\w/-]+\.md)(?:#([\w-]+))?\)", text):
        target = (page.parent / name).read_text().lower()
        assert not heading or f"## {heading.replace('-', ' ')}\n" in target


@pytest.mark.usefixtures("real")
@pytest.mark.parametrize(("page", "name"), [("README.md", "result"), ("docs/api.md", "results")])
def test_the_decoding_examples_run(page, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = (ROOT / page).read_text().split("```python\n")[1].split("```")[0]
    names = {"drafthead": drafthead}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL), names)
    first = names[name][0] if isinstance(names[name], list) else names[name]
    assert first.text
    assert first.tokens_per_step > 1

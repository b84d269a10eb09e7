import re

import pytest

import drafthead
from tests.helpers import REAL_MODEL, ROOT
from tests.manual import Reader, save_stand_ins, snippets

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    text = page.read_text()
    assert text.startswith("# ")
    for name, heading in re.findall(r"\]\(([\w/-]+\.md)(?:#([\w-]+))?\)", text):
        target = (page.parent / name).read_text().lower().replace("-", " ")
        assert not heading or f"## {heading.replace('-', ' ')}\n" in target


def test_the_contributors_guide_and_the_makefile_name_files_that_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text() + (ROOT / "Makefile").read_text()
    paths = re.findall(r"[`\t]([a-z]+/[a-z_/]+\.(?:py|md|yaml))", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_page_has_the_public_names():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in drafthead.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return save_stand_ins(tmp_path_factory.mktemp("stand_ins"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(snippets(page.read_text()))], ids=lambda page: page.name
)
def test_every_command_and_snippet_runs_unless_it_is_marked(page, stand_ins, tmp_path, monkeypatch):
    """tests/manual.py describes the marks."""
    reader = Reader(tmp_path, stand_ins, monkeypatch)
    for kind, *parts in snippets(page.read_text()):
        getattr(reader, kind)(*parts)


def test_only_what_is_marked_is_left_out():
    page = "```sh\na 'b c' \\\n d  # why\ne  # needs a GPU\n```\n"
    page += "<!-- needs a GPU -->\n```python\nf\n```\n"
    page += "- g\n  ```python\n  h\n  ```\n```yaml\n# i/j.yaml\n```\n```\nk\n```\n"
    wanted = [("sh", ["a", "b c", "d"]), ("python", "h\n"), ("file", "i/j.yaml", "# i/j.yaml\n")]
    assert list(snippets(page)) == wanted


def test_a_wrong_or_unknown_command_fails(stand_ins, tmp_path, monkeypatch):
    reader = Reader(tmp_path, stand_ins, monkeypatch)
    with pytest.raises(AssertionError, match="nodes must be"):
        reader.sh(["python", "eval.py", "tree.nodes=0"])
    with pytest.raises(pytest.fail.Exception, match="needs"):
        reader.sh(["vllm", "serve"])


@pytest.mark.usefixtures("real")
@pytest.mark.parametrize(
    ("page", "name"),
    [("README.md", "result"), ("docs/api.md", "results"), ("docs/models.md", "result")],
)
def test_the_decoding_examples_run(page, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = (ROOT / page).read_text().split("```python\n")[1].split("```")[0]
    names = {"drafthead": drafthead}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL), names)
    first = names[name][0] if isinstance(names[name], list) else names[name]
    assert first.text
    assert first.tokens_per_step > 1

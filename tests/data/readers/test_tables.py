"""CSV and TSV files as people and spreadsheets write them."""

import pytest

from drafthead.data.readers.conversations import read_conversations
from drafthead.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "a.csv"
        path.write_text(text, encoding="utf-8")
        return [[m["content"] for m in c.messages] for c in read_conversations(path, **options)]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "prompt;answer\na, b;1.50\n",
        "sep=|\nPROMPT|Answer \na, b|1.50",
        'Question, and more\nExported,today\n,\nid,prompt,answer\n\n1,"a, b",1.50\n,,\n',
        'prompt, answer\n"a, b", "1.50"\n',
        'prompt,answer,,\n"a, b",1.50,,\nprompt,answer,,\n',
        ',prompt,answer\n0,"a, b",1.50\n',
        '```csv\nprompt,answer\n"a, b",1.50\n```\n',
    ],
    ids=["semicolon", "pipe", "title", "spaces", "repeated header", "index column", "fenced"],
)
def test_the_layout_of_a_table_changes_nothing(read, text):
    assert read(text) == [["a, b", "1.50"]]


def test_a_comma_is_text_in_a_table_of_one_column(read):
    text = 'My list\nprompt\na, b\n"c\nd"\n"e" or f\n'
    assert read(text) == [["a, b"], ["c\nd"], ['"e" or f']]


def test_a_lone_name_beside_an_unnamed_column_still_shows_the_separator(read):
    assert read(";prompt\n0;a, b\n") == read("prompt;;\na, b;;\n") == [["a, b"]]


def test_a_tab_separated_file_needs_no_quoting(read):
    assert read('prompt\tanswer\n"Hi" means?\tHello\nb\n') == [['"Hi" means?', "Hello"], ["b"]]


def test_columns_find_a_header_of_unknown_names(read):
    assert read("Title\nleft;right\na;b\n", columns=["Right", "left"]) == [["b", "a"]]


def test_a_table_inside_a_cell_is_not_the_header(read):
    cell = "See:\n| Input | Output | Target |\nx"
    assert read(f'prompt,answer\na,"{cell}"\nb,c\n') == [["a", cell], ["b", "c"]]


def test_an_unclosed_quote_cannot_be_skipped_with_the_rows_after_it(read):
    with pytest.raises(InputError, match="line 3: a quote opens"):
        read('prompt,answer\na,b\n"c,d\ne,f\n', skip_broken=True)


def test_a_broken_row_of_several_lines_says_where_it_ends(read):
    with pytest.raises(InputError, match=r"line 2: .*runs to line 4"):
        read('prompt,answer\n"a,b\nc,d\n"e",f\n')


def test_a_long_cell_is_read_whole(read):
    assert read("prompt,answer\na," + "b" * 200_000) == [["a", "b" * 200_000]]


def test_a_broken_row_can_be_skipped(read):
    assert read('prompt,answer\na,b,c\n"d"e,f\ng,h\n', skip_broken=True) == [["g", "h"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Title\nleft;right\na;b\n", "line 2: none of 'left', 'right'.*columns="),
        ("who,said\nuser,hello\nassistant,hi\n", "line 1: none of 'who', 'said'"),
        ("prompt,Prompt\na,b\n", "line 1: there are two columns"),
        ('prompt,answer\n"a\nb",c\nd, e,f\n', "line 4: the row has more cells"),
        ('prompt,answer\n"a,b\nc,d\n', "line 2: a quote opens a cell and never closes"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)

import pytest

from drafthead import InputError
from drafthead.data import corpus as corpus_module
from drafthead.data.corpus import Corpus

EXAMPLES = [([9, 9, 9], [4, 5]), ([9], [5, 5, 70_000]), ([8, 9], [7, 7, 5, 3])]


def examples_of(corpus):
    return [corpus.example(index) for index in range(len(corpus))]


def test_a_corpus_gives_back_its_examples_and_their_lengths():
    corpus = Corpus.of(iter(EXAMPLES))
    assert examples_of(corpus) == EXAMPLES
    assert corpus.lengths.tolist() == [5, 4, 6]
    assert corpus.answer_lengths.tolist() == [2, 3, 4]
    assert len(Corpus.of([])) == 0


def test_a_saved_corpus_comes_back_whole(tmp_path):
    Corpus.of(EXAMPLES).save(tmp_path / "tokens")
    assert examples_of(Corpus.load(tmp_path / "tokens")) == EXAMPLES


def test_a_file_of_another_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "FORMAT_VERSION", 99)
        Corpus.of(EXAMPLES).save(tmp_path / "tokens")
    with pytest.raises(InputError, match="version 99"):
        Corpus.load(tmp_path / "tokens")


def test_a_split_is_repeatable_and_puts_each_example_on_one_side():
    examples = [([i], [i, i]) for i in range(30)]
    train, held_out = map(examples_of, Corpus.of(examples).split(4))
    assert len(held_out) == 4
    assert sorted(train + held_out) == examples
    assert examples_of(Corpus.of(examples).split(4)[1]) == held_out


@pytest.mark.parametrize(("count", "expected"), [(2, [5, 7]), (3, [3, 5, 7]), (1, [5])])
def test_frequent_tokens_count_answers_only_and_a_tie_goes_to_the_lower_id(count, expected):
    assert Corpus.of(EXAMPLES).frequent_tokens(count, 70_001).tolist() == expected

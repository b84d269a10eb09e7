"""Records of token ids with a mask."""

import pytest

from drafthead.data.readers.conversations import read_conversations
from drafthead.data.readers.records import conversation_of
from drafthead.errors import InputError
from tests.data.readers.file_variants import FORMATS, Variant

IDS, MASK = [5, 60, 7], [0, 1, 1]
ROW = {"input_ids": IDS, "loss_mask": MASK}
SHAPES = {
    "with its text": ROW | {"text": "<s>Q A"},
    "labels": {"input_ids": IDS, "labels": [-100, 60, 7]},
    "assistant_masks": {"input_ids": IDS, "assistant_masks": MASK},
    "completion_mask": {"input_ids": IDS, "completion_mask": [False, True, True]},
    "batch of one": {"input_ids": [IDS], "loss_mask": [[0.0, 1.0, 1.0]]},
    "padded": {"input_ids": [0, *IDS], "loss_mask": [0, *MASK], "attention_mask": [0, 1, 1, 1]},
    "as numpy prints it": {"input_ids": "[ 5 60\n  7]", "labels": "[-100   60    7]"},
}


def parts(record, columns=()):
    found = conversation_of(record, "", columns)
    return [message["content"] for message in found.messages], found.input_ids, found.loss_mask


@pytest.mark.parametrize("record", SHAPES.values(), ids=SHAPES)
def test_each_shape_gives_the_ids_and_the_mask(record):
    assert parts(record) == ([], IDS, MASK)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_holds_them_and_a_row_with_nothing_to_learn_is_empty(tmp_path, format):
    variant = Variant(format, untidy=True)
    (path := tmp_path / variant.name).write_bytes(
        variant.encode([ROW, ROW | {"loss_mask": [0, 0, 0]}])
    )
    assert [(c.input_ids, c.loss_mask) for c in read_conversations(path)] == [(IDS, MASK)]


def test_beside_a_prompt_only_a_loss_mask_makes_the_ids_count():
    assert parts(ROW | {"prompt": "Q"}) == (["Q"], IDS, MASK)
    assert parts(SHAPES["labels"] | {"prompt": "Q"}) == (["Q"], None, None)
    assert parts({"input_ids": IDS, "text": "Q"}) == (["Q"], None, None)
    assert parts(ROW | {"text": "Q"}, ["text"]) == (["Q"], None, None)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": IDS}, "needs one of 'loss_mask'"),
        (ROW | {"loss_mask": [1]}, "1 values for 3 input_ids"),
        (ROW | {"loss_mask": [0, 2, 1]}, "only 0 and 1"),
        (ROW | {"input_ids": [5, -1, 7]}, "-1, which is not a token id"),
        (ROW | {"input_ids": [5, 2**31, 7]}, "not a token id"),
        (ROW | {"input_ids": [5, "a", 7.5]}, "whole numbers"),
        (ROW | {"input_ids": "[5 ... 7]"}, "'input_ids'"),
        ({"input_ids": IDS, "labels": [60, 7, -100]}, "unshifted"),
    ],
)
def test_a_broken_row_gives_the_cause(record, cause):
    with pytest.raises(InputError, match=cause):
        parts(record)

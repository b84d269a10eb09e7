import pytest

from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE
from tests.models.families import (
    LLAMA4,
    check_chunked_prefill,
    check_decoding,
    check_logits,
    check_second_turn,
    check_tree_pass,
    module_logits,
    random_module,
)


@pytest.mark.parametrize("no_rope_layers", [[1, 0], [1, 1]])
def test_chunks_and_temperatures_follow_each_nodes_position(folder, no_rope_layers):
    module = random_module("llama4_text", **LLAMA4 | {"no_rope_layers": no_rope_layers})
    module.save_pretrained(folder)
    for source in (folder, module):
        model = load_pretrained(source, "float32", DEVICE, tokenizer=folder).model
        for check in (check_logits, check_tree_pass, check_chunked_prefill):
            check(model, module_logits(module))


def test_a_head_trains_and_decodes_past_the_ends_of_chunks(folder):
    module = random_module("llama4_text", **LLAMA4)
    module.save_pretrained(folder)
    base, reference = load_pretrained(folder, "float32", DEVICE), module_logits(module)
    check_second_turn(base, check_decoding(base, reference, folder), reference)

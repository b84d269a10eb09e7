"""Decodings recorded from apple/ml-recurrent-drafter."""

import json

from drafthead import Decoder, load_head
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, shared


def test_every_recorded_case_gives_the_same_tokens_in_the_same_steps():
    folder = shared("redrafter_reference")
    base = load_pretrained(folder / "base", "float32", DEVICE)
    cases = [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]
    assert len(cases) == 24
    for case in cases:
        tree = {"kind": "beam", "width": case["width"], "depth": case["depth"]}
        decoder = Decoder(base, load_head(folder / case["head"]), tree)
        (result,) = decoder.generate([case["prompt"]], max_new_tokens=64)
        assert (result.token_ids, result.steps) == (case["token_ids"], case["steps"]), case

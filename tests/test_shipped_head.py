"""The head in heads/ is also the proof that a stored head of format version 1 still opens."""

from drafthead import Decoder, load_head
from tests.helpers import ROOT, reference_greedy, reference_model

FOLDER = ROOT / "heads" / "smollm2-135m-instruct"


def test_it_fits_in_16_mb():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) <= 16_000_000


def test_it_writes_transformers_text_in_far_fewer_steps(real):
    decoder = Decoder(real, load_head(FOLDER), {"nodes": 16})
    prompt = "Why do leaves change colour in autumn?"
    result = decoder.generate(prompt, max_new_tokens=40)
    assert result.token_ids == reference_greedy(reference_model(real), decoder.encode(prompt), 40)
    assert result.tokens_per_step > 2  # it measures 2.29 here; a head that loaded wrongly gives 1

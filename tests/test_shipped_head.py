import json

import yaml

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
    assert result.tokens_per_step > 2  # a head that loaded wrongly gives 1


def test_it_is_what_its_experiment_trains():
    stored = json.loads((FOLDER / "config.json").read_bytes())
    recorded, recipe = stored["training"]["config"], ROOT / "configs/experiment/shipped_head.yaml"
    experiment = yaml.safe_load(recipe.read_bytes())
    for group in ("drafter", "optimizer", "train"):
        assert experiment[group].items() <= recorded[group].items()
    assert stored["training"]["step"] == experiment["train"]["max_steps"]
    assert stored["base"]["name"] == "HuggingFaceTB/SmolLM2-135M-Instruct"

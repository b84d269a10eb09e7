import json

import pytest
import torch
from transformers import GenerationConfig

from drafthead import Decoder, InputError
from drafthead.models.loading.generation_config import parse_generation_config
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import (
    DEVICE,
    editing_config,
    random_prompts,
    reference_greedy,
    reference_model,
    save_tiny_model,
)

# With each of these, transformers gives other tokens than ours, or refuses.
CHANGING = {
    **dict.fromkeys(("do_sample", "remove_invalid_values", "token_healing"), True),
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens", "top_k"), 5),
    **dict.fromkeys(("num_beams", "num_return_sequences", "no_repeat_ngram_size"), 2),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "encoder_repetition_penalty"), 2),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "top_h", "max_time"), 0.5),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "guidance_scale", "penalty_alpha"), 0.5),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), 0),
    **{key: [0] for key in ("suppress_tokens", "begin_suppress_tokens", "constraints")},
    **{key: [[5]] for key in ("bad_words_ids", "force_words_ids")},
    "sequence_bias": [[[5], -3.0]],
    "exponential_decay_length_penalty": [2, 1.5],
    "stop_strings": ["."],
    "watermarking_config": {"bias": 2.0},
    "dola_layers": "high",
}


def test_every_setting_that_changes_the_output_is_named(caplog):
    for key in CHANGING.keys() & vars(GenerationConfig()).keys():
        caplog.clear()
        parse_generation_config("the model", {key: CHANGING[key]})
        (message,) = caplog.messages
        assert key in message


def test_a_setting_that_transformers_adds_later_is_named(caplog, monkeypatch):
    monkeypatch.setattr(GenerationConfig, "validate", lambda self, **_: setattr(self, "top_z", 0))
    parse_generation_config("the model", {"top_z": 0.5})
    assert "top_z" in caplog.text


def test_defaults_and_harmless_settings_are_passed_over_in_silence(caplog):
    usual = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    usual |= {"bos_token_id": 1, "pad_token_id": 2, "cache_implementation": "hybrid"}
    assert parse_generation_config("the model", usual | {"hidden_size": 32}) == ([], 1)
    assert not caplog.records


@pytest.mark.parametrize("source", ["native", "adapter", "held", "config.json", "text_config"])
def test_the_models_settings_are_applied_as_in_transformers_or_named(tmp_path, caplog, source):
    settings = {
        "repetition_penalty": 1.3,
        "eos_token_id": [9, 20, 30, 40, 41, 42],
        "do_sample": True,
    }
    settings |= {"top_p": 0.9, "min_p": 0.1}
    save_tiny_model(tmp_path, generation=settings)
    module, prompts = reference_model(load_pretrained(tmp_path)), random_prompts(4, 9, 20)
    if "config" in source:
        (tmp_path / "generation_config.json").unlink()
        with editing_config(tmp_path) as config:
            config |= {"eos_token_id": None}
            config |= settings if source == "config.json" else {"text_config": settings}
    caplog.clear()
    model, device_map = module if source == "held" else tmp_path, {"adapter": "auto"}.get(source)
    decoder = Decoder.from_pretrained(
        model, dtype="float32", device=DEVICE, lookup=True, device_map=device_map
    )
    assert all(named in caplog.text for named in ("do_sample=True", "top_p=0.9", "min_p=0.1"))
    results = decoder.generate(prompts, max_new_tokens=24)
    assert [r.token_ids for r in results] == [reference_greedy(module, p, 24) for p in prompts]
    assert "stop_token" in {result.stop_reason for result in results}


@pytest.mark.parametrize(
    "settings", [{"eos_token_id": "</s>"}, {"eos_token_id": [[2]]}, {"repetition_penalty": "1.1"}]
)
def test_a_setting_of_the_wrong_type_is_refused_on_loading(tmp_path, settings):
    (save_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=next(iter(settings))):
        load_pretrained(tmp_path)


def test_a_stop_token_may_be_negative_or_written_as_a_float():
    assert (
        json.dumps(parse_generation_config("it", {"eos_token_id": [-100, 2.0]}).stop_ids)
        == "[-100, 2]"
    )


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_callers_setting_that_is_not_supported_is_named(tiny, method):
    call = getattr(Decoder(tiny), method)
    for key in CHANGING.keys() - {"temperature", "top_k", "top_p", "min_p", "max_new_tokens"}:
        with pytest.raises(TypeError, match=key):
            call("hello", **{key: CHANGING[key]})


def test_a_callers_settings_may_be_numpy_scalars(tiny):
    numbers = {"temperature": 0.5, "top_k": 9, "top_p": 0.75, "repetition_penalty": 2}
    scalars = {key: torch.tensor([value]).numpy()[0] for key, value in numbers.items()}
    decoder, asked = Decoder(tiny), {"max_new_tokens": 8, "seed": 0}
    assert decoder.generate("a", **asked, **scalars) == decoder.generate("a", **asked, **numbers)

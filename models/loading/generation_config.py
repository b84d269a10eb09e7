"""A model's generation config: the settings that are applied, and a warning for the others."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from drafthead.errors import require_count, require_number
from drafthead.files import read_json_object

log = logging.getLogger(__name__)

APPLIED = ("eos_token_id", "repetition_penalty")
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p")
SET_BY_CALLER = (*SAMPLING, "max_new_tokens", "max_length")
# Parts of the names of settings that change no token, or only tune one that gets a warning.
# Every other field of GenerationConfig gets a warning, even one that transformers adds later.
HARMLESS = ("cache", "compile", "output_", "assistant", "lookbehind", "prompt_lookup", "batching")
HARMLESS_NAMES = (
    *("_from_model_config", "_commit_hash", "transformers_version", "return_dict_in_generate"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "renormalize_logits"),
    *("low_memory", "prefill_chunk_size", "max_matching_ngram_size", "speculation_type", "use_mtp"),
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
)
# The values with which a setting does nothing, where those are not 0, False or empty
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
    "top_k": (0, 50),  # older configs list every default, these two among them
    "max_length": (20,),
}


class GenerationSettings(NamedTuple):
    stop_ids: list[int]
    repetition_penalty: float


def stored_settings(folder: Path, raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    if (path := folder / "generation_config.json").exists():
        return read_json_object(path)
    return (raw.get("text_config") or {}) | {k: v for k, v in raw.items() if v is not None}


def parse_generation_config(name: str | None, settings: Mapping[str, Any]) -> GenerationSettings:
    stops, penalty = (settings.get(key) for key in APPLIED)
    stop_ids = [] if stops is None else list(stops) if isinstance(stops, list | tuple) else [stops]
    stop_ids = [int(s) if isinstance(s, float) and s.is_integer() else s for s in stop_ids]
    for stop in stop_ids:  # some configs say "none" with a negative one
        require_count(f"Each eos_token_id of {name}", stop, least=-(2**31), most=2**31)
    require_number(f"The repetition_penalty of {name}", penalty := penalty or 1.0)

    unapplied = _unapplied(settings)
    if others := [key for key in unapplied if key not in SET_BY_CALLER]:
        log.warning("The generation settings %s of %s are not applied.", ", ".join(others), name)
    if callers := [f"{key}={settings[key]}" for key in unapplied if key in SET_BY_CALLER]:
        log.warning(
            "Sampling and length are yours to set, so %s of %s are not applied.",
            ", ".join(callers),
            name,
        )
    return GenerationSettings(stop_ids, penalty)


def _unapplied(settings: Mapping[str, Any]) -> list[str]:
    from transformers import GenerationConfig

    return [
        key
        for key in vars(GenerationConfig())
        if key not in (*APPLIED, *HARMLESS_NAMES)
        and not any(part in key for part in HARMLESS)
        and settings.get(key) not in (None, *NO_OP_VALUES.get(key, (0, [], {})))
    ]

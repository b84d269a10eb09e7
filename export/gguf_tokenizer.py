"""A transformers tokenizer as GGUF metadata, so that llama.cpp splits text into the same tokens."""

import json
from typing import Any

from drafthead.errors import InputError, first_line
from drafthead.export.base_weights import BaseCheckpoint
from drafthead.files import read_json_object

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
)
_LLAMA3 = _WORDS.replace("DIGITS", r"\p{N}{1,3}")
_SPACES = r"\s+(?!\S)|\s+"
_RUNS = "".join(rf"\s{{{n}}}(?!\S)|" for n in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")) + r"\s{1}"
# GGUF stores only the pre-tokenizer's name; llama.cpp has the patterns built in.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3 + _SPACES,): "llama-bpe",
    (_LLAMA3 + _RUNS,): "jais-2",
    (_WORDS.replace("DIGITS", r"\p{N}") + _SPACES,): "qwen2",
}


def add_tokenizer(writer: Any, model: BaseCheckpoint) -> None:
    from gguf import TokenType
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    try:  # with the config, so that it does not ask for a Jais model's remote code
        tokenizer: Any = AutoTokenizer.from_pretrained(
            model.files.tokenizer_folder, config=model.config, trust_remote_code=False
        )
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        # Some classes put their usual rules in place of those that the model was trained with.
        if (path := model.files.tokenizer_folder / "tokenizer.json").exists():
            saved = json.loads(Tokenizer.from_file(str(path)).to_str())
            rules |= {key: saved[key] for key in ("model", "pre_tokenizer")}
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load the tokenizer of {model.name}: {first_line(error)}."
        ) from error
    size, bpe = model.config.vocab_size, rules["model"]
    pre_tokenizer = _pre_tokenizer(rules)
    if bpe["type"] != "BPE" or not (bpe.get("byte_fallback") or pre_tokenizer):
        raise InputError(
            f"The tokenizer of {model.name} is not one that gguf exports: those are SentencePiece "
            f"BPE, and byte-level BPE in the manner of {', '.join(PRE_TOKENIZERS.values())}."
        )

    pieces = {index: (piece, TokenType.NORMAL) for piece, index in bpe["vocab"].items()}
    for added in rules["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        pieces[added["id"]] = (added["content"], kind)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    if pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        is_jais = (model.family, pre_tokenizer) == ("jais", "gpt-2")  # the same rule, by its name
        writer.add_tokenizer_pre("jais" if is_jais else pre_tokenizer)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        for piece in (f"<0x{byte:02X}>" for byte in range(256)):
            if piece in bpe["vocab"]:
                pieces[bpe["vocab"][piece]] = (piece, TokenType.BYTE)
        # SentencePiece first joins the pair that makes the token with the highest score.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        scores = [-ranks.get(pieces.get(index, ("",))[0], len(merges)) for index in range(size)]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([float(score) for score in scores])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    # A model may have more rows than its tokenizer has entries.
    rows = [pieces.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    writer.add_token_list([piece for piece, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    _add_special_tokens(writer, tokenizer, model)


def _pre_tokenizer(rules: dict[str, Any]) -> str | None:
    """llama.cpp's name for a byte-level tokenizer's pre-tokenizer, if it has one."""
    whole = rules["pre_tokenizer"] or {}
    steps, cuts = whole.get("pretokenizers", [whole]), []
    if not steps or steps[-1].get("type") != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return None
    for step in steps:
        if step["type"] == "Split":
            cuts.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            cuts.append(step["type"] if step.get("individual_digits", True) else None)
    name = PRE_TOKENIZERS.get(tuple(cuts))
    # llama-bpe also takes whole words that merging would not reach; dbrx is the same without.
    return "dbrx" if name == "llama-bpe" and not rules["model"].get("ignore_merges") else name


def _add_special_tokens(writer: Any, tokenizer: Any, model: BaseCheckpoint) -> None:
    path = model.folder / "generation_config.json"
    stops = read_json_object(path).get("eos_token_id") if path.exists() else None
    stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    special = dict(zip(("eos", "eot", "eom"), stops, strict=False))  # llama.cpp stops at all three
    special |= {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "unk", "pad")}
    for role, index in special.items():
        if index is not None and index < model.config.vocab_size:
            getattr(writer, f"add_{role}_token_id")(index)
    ids = tokenizer("a").input_ids
    writer.add_add_bos_token(ids[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(ids[-1] == tokenizer.eos_token_id)
    template = tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        writer.add_chat_template(template)

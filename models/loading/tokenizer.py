"""Loading a tokenizer from a folder, so that it gives the ids that it gives by its Hub name."""

import copy
import logging
from pathlib import Path
from typing import Any

from drafthead.errors import InputError, first_line
from drafthead.files import read_json_object
from drafthead.models.loading.config import bad_checkpoint
from drafthead.models.loading.resolve import find_folder

log = logging.getLogger(__name__)

TEKKEN = "tekken.json"  # Mistral's own format
TOKENIZER_FILES = ("*token*", "vocab*", "*.model", TEKKEN)
# mistral-common's encoder drops the spaces that end an answer, while its Jinja template does not.
STRIP_ANSWERS = """
{%- set stripped = namespace(messages=[]) %}
{%- for each in messages %}
    {%- if each.role == 'assistant' and each.content is string %}
        {%- set each = dict(each, content=each.content.rstrip(' ')) %}
    {%- endif %}
    {%- set stripped.messages = stripped.messages + [each] %}
{%- endfor %}
{%- set messages = stripped.messages -%}
"""


def find_tokenizer(given: Any, folder: Path | None, name: str, config: Any = None) -> Any:
    """`given` is a tokenizer, a folder or a Hub name. With None, it is the model's own."""
    from transformers import PreTrainedTokenizerBase

    if isinstance(given, PreTrainedTokenizerBase):
        return _with_jinja_template(given)
    if given is not None:
        folder, name, config = find_folder(given, "tokenizer", weights=False), str(given), None
    failure = f"Cannot load the tokenizer of {name}"
    try:
        with bad_checkpoint(failure):
            # Without its files, transformers makes up an empty tokenizer.
            if folder is None or not has_tokenizer(folder):
                raise InputError(f"{name} comes with no tokenizer, so name one with tokenizer=.")
            tokenizer = _with_jinja_template(_load(folder, name, config))
    except Exception as error:  # `tokenizers` raises this very class for a bad file
        if type(error) is not Exception:
            raise
        raise InputError(f"{failure}: {first_line(error)}.") from error
    if not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json_object(path).get("chat_template")  # a processor's
    if not tokenizer.chat_template and (folder / TEKKEN).exists():
        log.warning("%s has no chat template; for Mistral's, install mistral-common.", name)
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    # Not `glob`, which takes a folder that it may not list for an empty one
    return any(path.match(pattern) for path in folder.iterdir() for pattern in TOKENIZER_FILES)


def _load(folder: Path, name: str, config: Any) -> Any:
    from tokenizers import Tokenizer, decoders
    from transformers import AutoTokenizer, LlamaTokenizer, TokenizersBackend

    config = _auto_config(folder) if config is None else copy.copy(config)
    config.name_or_path = name  # transformers corrects some tokenizers' classes by their Hub names
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except (ValueError, ImportError):
        _check_sentencepiece(folder)
        raise
    # DeepSeek's byte-level tokenizers name Llama's class, which would impose SentencePiece's rules.
    # transformers 5.17 knows them only by name, which a copy in a folder does not have.
    rules = folder / "tokenizer.json"
    is_llama = isinstance(tokenizer, LlamaTokenizer) and rules.exists()
    if is_llama and isinstance(Tokenizer.from_file(str(rules)).decoder, decoders.ByteLevel):
        return TokenizersBackend.from_pretrained(folder)
    return tokenizer


def _check_sentencepiece(folder: Path) -> None:
    """transformers takes a damaged tokenizer.model for a tiktoken file, and blames that package."""
    from sentencepiece import SentencePieceProcessor

    file = folder / "tokenizer.model"
    if file.exists() and not (folder / "tokenizer.json").exists():
        try:
            SentencePieceProcessor(model_proto=file.read_bytes())
        except RuntimeError as error:
            raise InputError(
                f"{file} is not a SentencePiece model. It may be cut short or a Git LFS pointer; "
                "if it is in tiktoken's format, install tiktoken."
            ) from error


def _auto_config(folder: Path) -> Any:
    """The config that `AutoTokenizer` would read."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError):  # an unknown type of model, or a tokenizer alone
        return PreTrainedConfig.from_pretrained(folder)


def _with_jinja_template(tokenizer: Any) -> Any:
    """Replace mistral-common's tokenizer, which has no template and reads no special token in text.

    transformers picks it for a tekken.json wherever mistral-common is installed.
    """
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    from mistral_common.integrations.chat_templates.chat_templates import (
        convert_tokenizer_to_chat_template,
    )
    from transformers.integrations.mistral import convert_tekken_tokenizer

    file = Path(tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path)
    if file.suffix != ".json":
        raise InputError(f"mistral-common's tokenizer works only with a {TEKKEN}, not {file.name}.")
    template = STRIP_ANSWERS + convert_tokenizer_to_chat_template(file)
    return convert_tekken_tokenizer(str(file), template)

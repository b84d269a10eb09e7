"""`drafthead generate PROMPT`."""

import itertools
import os
import re
import sys
from functools import partial
from pathlib import Path

from drafthead.commands.common.config import (
    COMMON_KEYS,
    SAMPLING_KEYS,
    Config,
    Metrics,
    check_keys,
    model_options,
)
from drafthead.commands.common.launch import run
from drafthead.commands.common.loading import chosen_head
from drafthead.errors import InputError, require_flag
from drafthead.eval.report.terminal import printable
from drafthead.files import read_json

SETTINGS = (*SAMPLING_KEYS, "max_new_tokens", "seed", "logprobs")
OPTIONS = ("device", "tree", "lookup", "invariant", "verifier", "allow_other_base")
KEYS = (*COMMON_KEYS, *SETTINGS, *OPTIONS, "head", "allow_code", "tools")
NAMES = (*KEYS, "hydra", "--config-dir")
FOR_HYDRA = re.compile(r"(?!prompt=)([+~]*[A-Za-z_][\w.]*=|--?[a-z][a-z-]*(=|$))")
TAKES_A_VALUE = re.compile(r"--?(?!(m|multirun|resolve)$)[a-z][a-z-]*")


def main() -> None:
    """The prompt never meets Hydra, whose grammar would take it apart."""
    kept, prompts = sys.argv[:1], []
    for before, argument in itertools.pairwise(sys.argv):
        # "x=1, why?" is a prompt, and "head=my head" a setting.
        is_text = " " in argument and re.split(r"[.=/]", argument.lstrip("+~"))[0] not in NAMES
        if (FOR_HYDRA.match(argument) and not is_text) or TAKES_A_VALUE.fullmatch(before):
            kept.append(argument)
        else:
            prompts.append(argument.removeprefix("prompt="))
    if len(prompts) > 1:
        sys.exit(f"Error: There are {len(prompts)} prompts; put the words of one in quotes.")
    sys.argv[:] = kept
    run("generate", partial(job, prompt=prompts[0] if prompts else None))


def job(config: Config, prompt: str | None) -> Metrics:
    from drafthead.decoding.result import summary
    from drafthead.loading import Decoder

    check_keys(config, KEYS)
    for flag in ("allow_code", "allow_other_base"):
        require_flag(flag, config[flag])
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    if not (prompt and prompt.strip()):
        raise InputError('There is no prompt; give one as in drafthead generate "Why?".')
    tools = read_json(Path(str(config["tools"])).expanduser()) if config.get("tools") else None
    head, name = chosen_head(config)
    decoder = Decoder.from_pretrained(
        name,
        head=head,
        **model_options(config),
        dtype=config["model"]["dtype"],
        **{key: config[key] for key in OPTIONS if key in config},
    )
    settings = {key: config[key] for key in SETTINGS if key in config}
    stream = decoder.stream(prompt, tools=tools, **settings)
    try:
        while True:
            _show(next(stream))
    except StopIteration as end:
        result = end.value
    _show("\n")
    for token, logprob in zip(result.token_ids, result.logprobs or (), strict=False):
        _show(f"{logprob:.6f}\t{token}\t{decoder.base.chat.tokenizer.decode([token])!r}\n")
    seed = f" Seed: {result.seed}." if config["temperature"] else ""
    lossy = "" if decoder.verifier.lossless else f" Lossy verifier: {decoder.verifier.name}."
    print(f"{summary(result)} Stopped by: {result.stop_reason}.{seed}{lossy}", file=sys.stderr)
    return {"tokens_per_step": result.tokens_per_step}


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    if sys.stdout.isatty():  # a model may repeat the escape codes in its prompt
        text = printable(text)
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # as after `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

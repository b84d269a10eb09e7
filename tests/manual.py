"""Running a page's `sh` and `python` blocks in order, on a tiny model and budget.

- `# needs a GPU` (or anything else) at the end of a command leaves that command out.
- `<!-- needs a GPU -->` on the line before a block leaves the block out.
- A block whose first line is a file's name, as in `# mine.py`, is saved under that name. Hydra's
  `# @package` line goes before it.

Every model on the Hub is the tiny one, and a `head=` that does not exist is a head for it.
"""

import itertools
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import types
from importlib import import_module
from importlib.util import find_spec

import huggingface_hub
import pytest

import drafthead.commands
from drafthead.commands.common.config import resolved
from drafthead.commands.common.folders import LATEST_HEAD
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import CHATS, command, without_pdfs
from tests.helpers import ROOT, TEMPLATE, random_head, save_tiny_model, write_jsonl

MODEL, SHIPPED = "HuggingFaceTB/SmolLM2-135M-Instruct", "heads/smollm2-135m-instruct"
BLOCK = re.compile(r"(<!-- needs [^\n]+ -->\s*)?^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
SHELLS = ("sh", "bash", "shell")
INSTALLERS = ("pip install", "make check", "make test", "make setup")  # .ci/run does these itself
OPTIONAL = ("wandb", "gguf")  # a command that names one is left out where it is not installed
MOST = {  # of a setting, after the page's own value has been composed
    "max_new_tokens": 4,
    "repeats": 1,
    "train_tokens": 64,
    "train_length": 16,
    "peer_prompts": 1,
    "bench.limit": 2,
    "bench.transformers_tokens": 2,
    "data.conversations": 8,
    "data.limit": 8,
    "data.prompt_tokens": 4,
    "data.answer_tokens": 12,
    "train.max_steps": 2,
    "train.batch_tokens": 64,
    "train.checks": 1,
    "tune.tokens": 4,
    "tune.repeats": 1,
    "verify.samples": 8,
    "verify.sample_tokens": 8,
}


def snippets(text):
    """("file", name, content), ("python", code) or ("sh", words), for all that is not marked."""
    for mark, language, code in BLOCK.findall(text):
        code = textwrap.dedent(code)
        if mark:
            continue
        if named := re.match(r"(?:# @package .*\n)?# ([\w/-]+\.\w+)\n", code):
            yield "file", named[1], code
        elif language == "python":
            yield "python", code
        elif language in SHELLS:
            yield from (("sh", words) for words in _commands(code))


def _commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        if re.search(r"#.*\bneeds \w", line) or line.startswith(INSTALLERS):
            continue
        if words := shlex.split(line, comments=True):
            yield words


def save_stand_ins(folder):
    """A model that every export takes, and its heads, by kind."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 8192}
    model = save_tiny_model(folder / "model", vocab_size=264, **sizes)
    AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(model)
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("t", "h")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(model)
    base = load_pretrained(model, "float32", "cpu")
    for kind in ("redrafter", "eagle3"):
        random_head(base, kind).save_pretrained(folder / kind)
    return folder


class Reader:
    """Someone in a fresh folder, with the files that the manual takes for granted."""

    def __init__(self, folder, stand_ins, patch):
        self.folder, self.stand_ins, self.patch = folder, stand_ins, patch
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: stand_ins / "model")
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for kind in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
            patch.setenv(f"WANDB_{kind}_DIR", str(folder / ".wandb"))
        without_pdfs(patch)
        found = pkgutil.walk_packages(drafthead.commands.__path__, "drafthead.commands.")
        for module in [import_module(each.name) for each in found]:
            if hasattr(module, "resolved"):
                patch.setattr(module, "resolved", _cheap)
        self.session = types.ModuleType("reader")  # so that its classes can be imported
        self.session.drafthead = drafthead
        patch.setitem(sys.modules, "reader", self.session)
        write_jsonl(folder / "chats.jsonl", CHATS)
        write_jsonl(folder / "question.jsonl", [{"turns": ["why?", "so?"], "category": "qa"}] * 2)
        for head in (SHIPPED, "outputs/mine/head"):
            shutil.copytree(stand_ins / "redrafter", folder / head)
        LATEST_HEAD.write_text("outputs/mine/head")

    def file(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(content)
        self.patch.delitem(sys.modules, name.removesuffix(".py"), raising=False)

    def python(self, code):
        exec(code, vars(self.session))

    def sh(self, words):
        line = shlex.join(words)
        if any(name in line and not find_spec(name) for name in OPTIONAL):
            return
        match list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, words)):
            case ["make", target]:
                self._make(target)
            case ["python", ("train.py" | "eval.py") as script, *arguments]:
                self._drafthead(line, script.removesuffix(".py"), *arguments)
            case ["drafthead", *arguments]:
                self._drafthead(line, *arguments)
            case _:
                pytest.fail(f"Cannot run `{line}`; end it with `# needs ...`.")

    def _make(self, target):
        if shutil.which("make"):
            dry = ["make", "--no-print-directory", "-n", "-o", "setup", target]
            recipe = subprocess.check_output(dry, cwd=ROOT, text=True)
            for words in _commands(recipe.replace(".venv/bin/", "")):
                self.sh(words)

    def _drafthead(self, line, *arguments):
        kind = "eagle3" if "speculators" in arguments else "redrafter"
        for key, _, value in (argument.partition("=") for argument in arguments):
            for head in value.split(",") if key in ("head", "init_head") else ():
                if head != "none" and head[0] != "/" and not (self.folder / head).exists():
                    shutil.copytree(self.stand_ins / kind, self.folder / head)
        outcome = command(self.folder, *arguments)
        if "wandb" in line and "wandb" in sys.modules:
            sys.modules["wandb"].teardown()  # or it would keep this run's settings for later ones
        assert outcome.status == 0, f"{line}\n{outcome.err}"


def _cheap(composed):
    composed.device = "cpu"
    config = resolved(composed)
    for path, most in MOST.items():
        group, _, key = path.rpartition(".")
        settings = config.get(group) or {} if group else config
        if key in settings:
            settings[key] = min(settings[key] or most, most)
    return config

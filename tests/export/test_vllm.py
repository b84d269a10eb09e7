import json
import shlex
import shutil

import pytest
import torch

from drafthead import Decoder, load_head
from drafthead.drafters.storage.saving import save_head
from drafthead.export import vllm, writing
from tests.commands.running import succeed
from tests.export.exporting import config_of, export, refusal
from tests.helpers import random_head, save_tiny_model, scrambled


def served(folder, *settings):
    """The base model and the speculative config of the command that the export prints."""
    printed = succeed(folder, "export", "vllm", "head=head", "overwrite=true", *settings).out
    *start, model, flag, config = shlex.split(printed.splitlines()[-1])
    assert [*start, flag] == ["vllm", "serve", "--speculative-config"]
    return model, json.loads(config)


@pytest.mark.parametrize("kind", writing.HOLDS["vllm"])
def test_each_kind_gets_its_method_and_drafts_as_before(tiny, tmp_path, kind):
    save_head(head := scrambled(random_head(tiny, kind)), tmp_path / "head")
    model, config = served(tmp_path, "depth=2")
    methods = {"dflash2": "dflash", "dspine": "dflash"}
    method = "drafthead" if kind.startswith("redrafter") else methods.get(kind, kind)
    out = tmp_path.resolve() / "outputs/vllm"
    length = head.max_depth or 2
    assert config == {"method": method, "model": str(out), "num_speculative_tokens": length}
    assert model == str(tiny.folder)
    before, after = (
        Decoder(tiny, each, {"nodes": 8}, allow_other_base=True).generate(
            "hello", max_new_tokens=4, trace=True
        )
        for each in (head, load_head(out))
    )
    assert [step.tokens for step in before.trace] == [step.tokens for step in after.trace]


def test_the_flagship_takes_its_output_rows_and_names_each_layer_once(tiny, tmp_path):
    head = random_head(tiny, "redrafter_attn", draft_vocab_size=20, layers=[2, 0, 2])
    out, _ = export(tmp_path, "vllm", "dtype=bfloat16", head=head)
    config = config_of(out)
    assert (config["architectures"], config["dtype"]) == ([vllm.ARCHITECTURE], "bfloat16")
    assert config["eagle_aux_hidden_state_layer_ids"] == [0, 2]
    assert torch.equal(load_head(out).lm_head, head.lm_head.bfloat16().float().cpu())
    assert not head.options["train_output"]


@pytest.mark.parametrize(("stored", "length"), [(3, 3), (None, 5), ("3", 5), (-1, 5)])
def test_the_chain_has_the_length_that_training_found_best(tiny, tmp_path, stored, length):
    save_head(random_head(tiny), tmp_path / "head", training={"best_chain_length": stored})
    assert served(tmp_path)[1]["num_speculative_tokens"] == length
    assert served(tmp_path, "depth=7")[1]["num_speculative_tokens"] == 7


def test_the_command_names_a_hub_model_or_any_folder(tiny, tmp_path, monkeypatch):
    save_head(random_head(tiny), tmp_path / "head")
    odd = shutil.copytree(tiny.folder, tmp_path / "it's é $HOME")
    model, config = served(tmp_path, f"model.name={odd.name}", "output_dir=a 'b'")
    assert (model, config["model"]) == (str(odd.resolve()), str(tmp_path.resolve() / "a 'b'"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tiny.folder))
    assert served(tmp_path, "model.name=someone/tiny")[0] == "someone/tiny"


def test_another_models_sizes_and_a_bad_length_are_refused(tiny, tmp_path):
    other, head = save_tiny_model(tmp_path / "other", num_hidden_layers=2), random_head(tiny)
    assert "num_hidden_layers 3" in refusal(tmp_path, "vllm", head=head, model=other)
    assert "depth must be" in refusal(tmp_path, "vllm", "depth=0", head=head)

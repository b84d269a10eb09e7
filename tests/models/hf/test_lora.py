import json
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load, save_file

from drafthead import Decoder, InputError
from drafthead.data.prepare import prepare_corpus
from drafthead.data.settings import DataSettings
from drafthead.eval.live.timing import Transformers
from drafthead.export.base_weights import read_checkpoint
from drafthead.models.loading.pretrained import load_chat, load_pretrained
from drafthead.models.native.model import NativeModel
from tests.commands.running import evaluate, train
from tests.export.exporting import export, refusal
from tests.helpers import DEVICE, chat_of, composed, cut_short, random_head, reference_model
from tests.models.families import (
    BRIEFLY,
    check_decoding,
    check_logits,
    check_second_turn,
    module_logits,
    random_module,
    with_lora,
)

WEIGHTS = "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def held(tiny):
    return with_lora(reference_model(tiny))


@pytest.fixture
def lora(held, tmp_path):
    held.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


def loaded(source, dtype="float32", **options):
    return load_pretrained(source, dtype, DEVICE, **options)


def fingerprint(*arguments, **options):
    return loaded(*arguments, **options).model.spec.fingerprint


def configure(lora, **changes):
    path = lora / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@contextmanager
def editing(lora):
    tensors = load((lora / WEIGHTS).read_bytes())
    yield tensors
    save_file(tensors, lora / WEIGHTS)


def test_a_folder_runs_natively_trains_a_head_and_decodes_as_peft_does(held, lora, tiny):
    base, reference = loaded(lora), module_logits(held)
    assert isinstance(base.model, NativeModel)
    head = check_decoding(base, reference, lora.parent)
    check_second_turn(base, head, reference)
    check_logits(base.model, module_logits(Transformers(base).model))
    answers = (Decoder.from_pretrained(m, head=head, dtype="float32") for m in (held, lora))
    assert len({decoder.generate("hello", max_new_tokens=12).text for decoder in answers}) == 1
    with pytest.raises(InputError, match="allow_other_base"):
        Decoder(tiny, head)


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen2", {}, {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 3}}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", TIED, {"trainable_token_indices": [5, 9]}),
        ("gpt2", {"num_key_value_heads": ...}, {"target_modules": ["c_attn"]}),
        ("mixtral", {"num_local_experts": 4}, {"target_modules": "all-linear"}),
    ],
)
def test_a_folder_and_its_peft_model_are_one_model_and_the_callers_is_left_as_it_was(
    folder, tmp_path, family, changes, options
):
    module = random_module(family, **changes)
    module.save_pretrained(folder)
    held = with_lora(type(module).from_pretrained(folder).to(DEVICE), **options)
    held.save_pretrained(tmp_path / "lora")
    held.train()
    before = {key: (t.clone(), t.requires_grad) for key, t in held.named_parameters()}
    models = loaded(held).model, loaded(tmp_path / "lora").model
    assert all(part.training for part in held.modules())
    assert before.keys() == dict(held.named_parameters()).keys()
    for key, tensor in held.named_parameters():
        assert torch.equal(tensor, before[key][0])
        assert tensor.requires_grad == before[key][1]
    for model in models:
        check_logits(model, module_logits(held.eval()))
    assert models[0].spec.fingerprint == models[1].spec.fingerprint


def test_a_lora_brings_its_own_tokens_and_template(tiny, tmp_path):
    module = reference_model(tiny)
    module.resize_token_embeddings(51, mean_resizing=False)
    held = with_lora(module)
    held.save_pretrained(tmp_path)
    tiny.chat.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("q {{ messages[0].content }}")
    base = loaded(tmp_path)
    check_logits(base.model, module_logits(held))
    assert base.chat.render(chat_of("hi")) == load_chat(tmp_path)[0].render(chat_of("hi")) == "q hi"


def test_the_fingerprint_tells_loras_apart_even_where_rounding_hides_them(tiny, lora):
    first = fingerprint(lora)
    assert first == fingerprint(lora, "bfloat16") == fingerprint(lora, device_map="auto")
    assert first == fingerprint(shutil.copytree(lora, lora.parent / "copy"), quant="int8")
    found = [tiny.model.spec.fingerprint, first]
    for alpha in (1e-9, 2e-9):
        configure(lora, lora_alpha=alpha)
        found.append(fingerprint(lora))
    with editing(lora) as tensors:
        tensors[min(tensors)] *= 2
    assert len({*found, fingerprint(lora)}) == 5


def test_a_checkpoint_with_a_lora_in_its_folder_stays_that_checkpoint(tiny, lora, caplog):
    shutil.copytree(tiny.folder, lora, dirs_exist_ok=True)
    assert fingerprint(lora) == tiny.model.spec.fingerprint
    assert "also holds a LoRA" in caplog.text


def test_a_lora_gets_its_own_token_cache(tiny, lora, tmp_path):
    changes = {"conversations": 8, "prompt_tokens": 4, "answer_tokens": 8}
    settings = DataSettings(**composed("train", f"data.cache_dir={tmp_path}")["data"] | changes)
    bases = [tiny, loaded(lora)]
    configure(lora, lora_alpha=9)
    corpora = [prepare_corpus(base, settings) for base in (*bases, loaded(lora))]
    assert len({corpus.fingerprint() for corpus in corpora}) == 3


def test_the_commands_train_evaluate_and_export_a_lora(held, lora, tiny, tmp_path):
    train(tmp_path, lora, *BRIEFLY, "drafter=redrafter")
    assert evaluate(tmp_path)[0]["equal_to_plain"] == 2
    export(tmp_path, "trtllm", "head=run/head")
    shutil.rmtree(tmp_path / "out")
    assert "differ" in refusal(tmp_path, "trtllm", "head=run/head", model=tiny.folder)
    merged = held.merge_and_unload().cpu().state_dict()
    torch.testing.assert_close(read_checkpoint(lora, ("llama",)).tensors, merged)
    eagle = random_head(loaded(lora), "eagle3")
    assert "such as the merged one" in refusal(tmp_path, "speculators", head=eagle)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type PROMPT_TUNING"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"alora_invocation_tokens": [4]}, "sets alora_invocation_tokens"),
        ({"megatron_config": {"a": 1}}, "sets megatron_config"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved"}, "not found.*base_model_name_or_path in"),
        ({"base_model_name_or_path": "./moved", "revision": "v2"}, "revision v2"),
        ({"target_modules": ["nothing"]}, "peft cannot load .*nothing"),
        ({"target_modules": ["q_proj"]}, "has the tensor .*down_proj"),
        ({"target_modules": ["q_proj", "k_proj", "down_proj"]}, "lacks the tensor .*k_proj"),
        ({"r": 4}, "peft cannot load"),
    ],
)
def test_a_lora_that_cannot_be_merged_is_refused_with_the_reason(lora, changes, words):
    configure(lora, **changes)
    with pytest.raises(InputError, match=words):
        loaded(lora)


def test_bad_weights_and_a_missing_extra_are_named(lora, monkeypatch):
    with editing(lora) as tensors:
        tensors[min(tensors)][0] = torch.nan
    with pytest.raises(InputError, match=r"cannot merge .*NaN"):
        loaded(lora)
    cut_short(lora / WEIGHTS)
    with pytest.raises(InputError, match="damaged"):
        loaded(lora)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"pip install 'drafthead\[peft\]'"):
        loaded(lora)
    (lora / WEIGHTS).rename(lora / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled"):
        loaded(lora)


def test_a_lora_is_not_merged_into_offloaded_weights(tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    places = {"model": "cpu", "lm_head": "disk"}
    module = AutoModelForCausalLM.from_pretrained(
        tiny.folder, device_map=places, offload_folder=tmp_path
    )
    with pytest.raises(InputError, match="offloaded"):
        load_pretrained(with_lora(module))


def test_a_peft_model_gives_its_active_lora_and_must_not_be_disabled(held):
    first = fingerprint(held)
    held.add_adapter("other", held.peft_config["default"])
    assert fingerprint(held) == first
    held.set_adapter("other")
    assert fingerprint(held) != first
    check_logits(loaded(held).model, module_logits(held))
    with held.disable_adapter(), pytest.raises(InputError, match="disabled"):
        loaded(held)
    held.set_adapter("default")
    held.merge_adapter()
    check_logits(loaded(held).model, module_logits(held))

"""A file that is not what was saved gives an error that names it, or else changes nothing."""

import json
import operator
import re
from functools import reduce

import pytest
import torch
from safetensors.torch import load, save_file

from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.drafters.storage.tuned_trees import NAME
from drafthead.export.speculators import LAYERS_KEY
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import assert_one_sentence, command
from tests.formats.released import FOLDER, HEADS, LOGITS, TOKENS, base, copy_of, logits_of
from tests.helpers import editing_config, save_tiny_model

OURS = [name for name in HEADS if name.startswith("head_v")]
WRONG = [10**9, 10**30, -1, 2.5, "7", [], {"a": 1}]


@pytest.fixture(params=HEADS)
def name(request):
    return request.param


@pytest.fixture
def folder(name, tmp_path):
    return copy_of(name, tmp_path)


def test_each_tensor_is_named_if_it_is_missing_misshapen_or_of_another_type(folder):
    tensors = load((path := folder / "model.safetensors").read_bytes())
    tensors.pop("embed_tokens.weight", None)  # the base model's, which is not read
    for key, tensor in tensors.items():
        others = {k: t for k, t in tensors.items() if k != key}
        wrong = [tensor[1:], tensor.bfloat16()]  # which would round token ids
        if tensor.is_floating_point():
            wrong[1:] = tensor.to(torch.int8), tensor.double() + 1e300
        for stored in (others, *(others | {key: t.clone()} for t in wrong)):
            save_file(stored, path)
            with pytest.raises(InputError, match=rf"tensor {re.escape(key)}\b"):
                load_head(folder)
    for extra in {"lm_head.weight", "blocks.9.bias"} - tensors.keys():
        save_file(tensors | {extra: torch.zeros(48, 64)}, path)
        with pytest.raises(InputError, match=f"tensor {extra}, unknown"):
            load_head(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_file_cut_anywhere_is_named(folder, file):
    content = (folder / file).read_bytes().rstrip(b"\n")
    for length in (0, 7, 100, len(content) // 2, len(content) - 1):
        (folder / file).write_bytes(content[:length])
        with pytest.raises(InputError, match=file):
            load_head(folder)


def places_in(value, path=()):
    """Of every value, but for the training record and a list's later items."""
    if isinstance(value, dict | list):
        for key in value.keys() - {"training"} if isinstance(value, dict) else [0][: len(value)]:
            yield (*path, key)
            yield from places_in(value[key], (*path, key))


def with_value(text, place, value):
    content = json.loads(text)
    reduce(operator.getitem, place[:-1], content)[place[-1]] = value
    return json.dumps(content)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_wrong_value_in_a_config_is_refused_or_changes_no_logit(name, folder):
    text = (folder / "config.json").read_text()
    for place in places_in(json.loads(text)):
        for value in WRONG:
            if place[-1] in ("eps", "rms_norm_eps", "rope_theta") and value in (10**9, 10**30, 2.5):
                continue  # no tensor can contradict these
            if (place[-1], value) == (LAYERS_KEY, []):
                continue  # which means the default layers
            (folder / "config.json").write_text(with_value(text, place, value))
            try:
                head = load_head(folder)
                head.for_decoding(base().model)
                Decoder(base(), head, {"nodes": 1})
            except InputError:
                continue
            assert torch.allclose(logits_of(head), LOGITS[name], atol=1e-3), (place, value)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("head_v1/redrafter", "options.exit_dim"),
        ("head_v1/redrafter", "options.num_layers"),
        ("head_v1/redrafter", "base.vocab_size"),
        ("head_v1/redrafter", "base.num_layers"),
        ("head_v1/redrafter_attn", "options.width"),
        ("head_v1/redrafter_attn", "options.mlp_ratio"),
        ("head_v1/medusa", "options.heads"),
        ("head_v1/medusa", "base.hidden_size"),
        ("head_v1/eagle3", "base.mlp_size"),
        ("apple", "exit_dim"),
        ("apple", "num_draft_layers"),
        ("speculators", "transformer_layer_config.hidden_size"),
        ("speculators", "transformer_layer_config.intermediate_size"),
        ("speculators", "transformer_layer_config.num_hidden_layers"),
    ],
)
def test_a_huge_size_is_refused_before_any_weight_is_made(folder, place, monkeypatch):
    def only_outlines(module, _, weight, register=torch.nn.Module.register_parameter):
        assert weight is None or weight.is_meta
        register(module, _, weight)

    monkeypatch.setattr(torch.nn.Module, "register_parameter", only_outlines)
    path = folder / "config.json"
    path.write_text(with_value(path.read_text(), place.split("."), 10**9))
    with pytest.raises(InputError, match="000000000"):
        load_head(folder)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """Other weights of the same sizes."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    folder = save_tiny_model(tmp_path_factory.mktemp("twin"), 1, num_key_value_heads=1, **sizes)
    return load_pretrained(folder, "float32", "cpu")


@pytest.mark.parametrize("name", OURS)
def test_another_model_of_the_same_sizes_is_taken_only_on_request(name, twin):
    with pytest.raises(InputError, match=r"made for example/tiny.*allow_other_base"):
        Decoder(twin, load_head(FOLDER / name))
    allowed = Decoder(twin, load_head(FOLDER / name), {"nodes": 6}, allow_other_base=True)
    ours, plain = (d.generate([TOKENS], max_new_tokens=6)[0] for d in (allowed, Decoder(twin)))
    assert ours.token_ids == plain.token_ids


@pytest.mark.parametrize("name", ["head_v1/medusa"])
def test_a_missing_key_is_named(folder):
    for key in ("kind", "options", "base", "calibration"):
        with editing_config(folder) as config:
            value = config.pop(key)
        with pytest.raises(InputError, match=rf"config\.json lacks the key '{key}'"):
            load_head(folder)
        with editing_config(folder) as config:
            config[key] = value


@pytest.mark.parametrize("name", ["head_v1/medusa"])
def test_a_wrong_value_among_tuned_trees_names_their_file(folder):
    text = (FOLDER / "tuned_trees_v2.json").read_text()
    sizes = [("trees", 0, size) for size in ("nodes", "width", "depth")]
    settings = [("trees", 0, "setting", key) for key in json.loads(text)["trees"][0]["setting"]]
    cases = [(place, value) for place in sizes for value in WRONG]
    cases.append((("trees", 2, "setting", "quant"), "INT8"))
    for place, value in cases + [(place, 2.5) for place in (*settings, ("format_version",))]:
        (folder / NAME).write_text(with_value(text, place, value))
        with pytest.raises(InputError, match=NAME):
            load_head(folder)


@pytest.mark.parametrize(
    ("source", "key", "change"),
    [
        ("token_cache_v1_checksum", "tokens", lambda tokens: tokens.flip(0)),
        ("token_cache_v1", "tokens", lambda tokens: tokens[:-1]),
        ("token_cache_v1", "tokens", torch.neg),
        ("token_cache_v1", "tokens", lambda tokens: tokens.float()),
        ("token_cache_v1", "spans", lambda spans: spans.flip(1)),
        ("token_cache_v1", "spans", lambda spans: spans[:, :2].contiguous()),
        ("token_cache_v1", "sampled", lambda sampled: sampled + 1000),
        ("token_cache_v1", "format_version", lambda version: version.expand(2).clone()),
    ],
)
def test_a_damaged_token_cache_is_named(source, key, change, tmp_path):
    tensors = load((FOLDER / f"{source}.safetensors").read_bytes())
    save_file(tensors | {key: change(tensors[key])}, path := tmp_path / "cached")
    with pytest.raises(InputError, match="cached is damaged"):
        Corpus.load(path)


def test_a_text_in_the_place_of_a_figure_names_the_results(tmp_path):
    pytest.importorskip("matplotlib")
    text = (FOLDER / "results_v1_first.json").read_text()
    (tmp_path / "edited.json").write_text(with_value(text, ["tokens_per_step"], "n/a"))
    assert_one_sentence(command(tmp_path, "report", "edited.json"), "edited.json")

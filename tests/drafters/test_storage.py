import errno
import sys
from unittest.mock import Mock

import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.drafters.redrafter import ReDrafter
from drafthead.drafters.storage import saving
from drafthead.drafters.storage.saving import FORMAT_VERSION, kind_of, save_head
from tests.helpers import editing_config, editing_tensors, random_head, save_tiny_model

OUTSIDE_CODE = """
from drafthead.drafters.redrafter import ReDrafter

class Mine(ReDrafter):
    pass
"""


@pytest.fixture
def head(tiny):
    return random_head(tiny, draft_vocab_size=16).cpu()


@pytest.fixture
def folder(head, tmp_path):
    save_head(head, tmp_path / "head")
    return tmp_path / "head"


def assert_same(loaded, head):
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)
    assert (loaded.options, loaded.base) == (head.options, head.base)


@pytest.mark.parametrize("options", [{}, {"rnn": False, "exit_dim": 80, "num_layers": 1}])
def test_a_head_comes_back_as_it_was_saved(tiny, tmp_path, options):
    head = random_head(tiny, **options).cpu()
    save_head(head, tmp_path / "head")
    assert {p.name for p in (tmp_path / "head").iterdir()} == {"config.json", "model.safetensors"}
    assert_same(load_head(tmp_path / "head"), head)
    assert_same(load_head(str(tmp_path)), head)  # the run's folder serves too


def test_the_draft_vocabulary_is_stored_exactly_even_in_half_precision(head, folder):
    save_head(head, folder, torch.bfloat16)
    loaded = load_head(folder)
    assert torch.equal(loaded.token_ids, head.token_ids)
    assert torch.equal(loaded.output(0), head.output(0).bfloat16().float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "upgrade drafthead"),
        ({"format_version": "one"}, "format_version"),
        ({"kind": "oracle"}, "unknown kind 'oracle'"),
        ({"options": {"colour": 1}}, "colour"),
        ({"base": None}, "config.json is not valid"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(folder, changes, message):
    with editing_config(folder) as config:
        config |= changes
    with pytest.raises(InputError, match=message):
        load_head(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rnn_u.bias", None, "lacks the tensor rnn_u.bias"),
        ("rnn_w.bias", torch.zeros(32), "rnn_w.bias, unknown"),
        ("rnn_u.bias", torch.zeros(31), r"rnn_u.bias .* shape \[31\]"),
        ("rnn_u.bias", torch.full((32,), torch.nan), "NaN .* rnn_u.bias"),
        ("token_ids", torch.arange(40, 56), "draft vocabulary"),
        ("token_ids", torch.arange(16) // 2, "draft vocabulary"),
    ],
    ids=["missing", "extra", "misshapen", "NaN", "unknown tokens", "repeated tokens"],
)
def test_a_wrong_tensor_is_refused_by_name(folder, name, value, message):
    with editing_tensors(folder) as tensors:
        tensors[name] = value
        if value is None:
            del tensors[name]
    with pytest.raises(InputError, match=message):
        load_head(folder)


def test_a_folder_of_another_kind_is_not_taken_for_a_head(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    with pytest.raises(InputError, match="is not a head"):
        load_head(tmp_path)


def test_outside_code_is_imported_only_when_allowed(head, folder, tmp_path, monkeypatch):
    (tmp_path / "my_own_drafter.py").write_text(OUTSIDE_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    with editing_config(folder) as config:
        config["kind"] = "my_own_drafter.Mine"
    with pytest.raises(InputError, match=r"my_own_drafter\.Mine.*allow_code"):
        load_head(folder)
    assert "my_own_drafter" not in sys.modules

    loaded = load_head(folder, allow_code=True)
    assert type(loaded) is sys.modules.pop("my_own_drafter").Mine
    assert kind_of(loaded) == "my_own_drafter.Mine"
    assert_same(loaded, head)


def test_allowed_code_must_still_be_a_drafter(folder):
    with editing_config(folder) as config:
        config["kind"] = "collections.Counter"
    with pytest.raises(InputError, match="is not a drafter"):
        load_head(folder, allow_code=True)


def test_other_weights_of_the_same_sizes_are_refused_unless_allowed(folder, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="allow_other_base"):
        Decoder.from_pretrained(other, head=folder, device="cpu")
    allowed = Decoder.from_pretrained(other, head=folder, device="cpu", allow_other_base=True)
    assert allowed.head is not None


@pytest.mark.parametrize("size", ["hidden_size", "vocab_size"])
def test_a_model_of_other_sizes_is_always_refused(folder, tmp_path, size):
    other = save_tiny_model(tmp_path / "other", **{size: 64})
    with pytest.raises(InputError, match=f"with {size} .* has 64"):
        Decoder.from_pretrained(other, head=folder, device="cpu", allow_other_base=True)


def test_a_full_disk_leaves_the_earlier_head_and_no_litter(tiny, head, folder, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(saving, "write_file", Mock(side_effect=full))
    with pytest.raises(InputError, match="No space left"):
        save_head(random_head(tiny), folder)
    assert_same(load_head(folder), head)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(("value", "dtype"), [(torch.nan, torch.float32), (1e6, torch.float16)])
def test_weights_that_are_not_finite_never_replace_a_good_head(tiny, head, folder, value, dtype):
    broken = random_head(tiny)
    broken.lm_head.weight.data[0, 0] = value
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        save_head(broken, folder, dtype)
    assert_same(load_head(folder), head)


class Tied(ReDrafter):
    def __init__(self, base, **options):
        super().__init__(base, **options)
        self.rnn_w.weight = self.rnn_u.weight


def test_tied_layers_are_saved_and_come_back_tied(tiny, tmp_path):
    (head := Tied(tiny.model.spec, exit_dim=None, num_layers=1, rnn=True)).save_pretrained(tmp_path)
    assert_same(loaded := load_head(tmp_path, allow_code=True), head)
    assert loaded.rnn_w.weight is loaded.rnn_u.weight


class WithTable(ReDrafter):
    def __init__(self, base, **options):
        super().__init__(base, **options)
        self.register_buffer("table", torch.arange(3), persistent=False)


def test_a_buffer_that_is_not_saved_is_built_again(tiny, tmp_path):
    save_head(WithTable(tiny.model.spec, exit_dim=None, num_layers=1, rnn=False), tmp_path / "head")
    assert load_head(tmp_path / "head", allow_code=True).table.tolist() == [0, 1, 2]

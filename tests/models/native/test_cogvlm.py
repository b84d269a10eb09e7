import json

import pytest
import torch
from safetensors.torch import save_file

from drafthead import Decoder, InputError
from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import command, train
from tests.helpers import write_jsonl
from tests.models import families
from tests.models.families import BRIEFLY
from tests.models.native.variants import (
    CAT,
    DOG,
    IMAGES,
    make,
)


def test_a_head_is_trained_and_measured_on_text_that_follows_an_image(folder, tmp_path):
    families.save_cogvlm(folder)
    save_file(IMAGES, tmp_path / "images.safetensors")
    asked = [{"prompt": f"<image:{name}>what is {i}?"} for i in range(4) for name in IMAGES]
    write_jsonl(tmp_path / "asked.jsonl", asked)
    images, evals = "model.images=images.safetensors", "max_new_tokens=12 bench.limit=2"
    train(
        tmp_path,
        folder,
        images,
        *BRIEFLY,
        "data.path=asked.jsonl",
        "questions=asked.jsonl",
        f"+evals.after='{evals}'",
    )
    (cache,) = tmp_path.glob("outputs/cache/*.safetensors")
    assert {48, 49} <= set(Corpus.load(cache).tokens.tolist())
    assert json.loads((tmp_path / "run/after/results.json").read_bytes())["equal_to_plain"] == 2
    outcome = command(tmp_path, "eval", "bench.path=asked.jsonl")
    assert "<image:cat>" in outcome.err


def test_images_take_their_places_in_a_prompt_and_in_the_token_caches_key(folder, tiny):
    base, _ = make(folder, "cogvlm")
    assert base.chat.encode_rendered(["<s><image:dog.png>a<image:cat>"]) == [[1, *DOG, 3, *CAT]]
    other = load_pretrained(folder, images=IMAGES | {"cat": IMAGES["cat"][None] + 1})
    assert other.chat.fingerprint() != base.chat.fingerprint()
    with pytest.raises(InputError, match="only a part of the image"):
        TreeDecoder(base).generate([[1, *CAT[1:]]])
    with pytest.raises(InputError, match=r"'cat' must be .* \[rows, 32\]"):
        Decoder.from_pretrained(folder, images={"cat": torch.zeros(5, 31)})
    with pytest.raises(InputError, match="Only CogVLM"):
        Decoder.from_pretrained(tiny.folder, images=IMAGES)


def test_a_checkpoint_without_a_tokenizer_takes_another(tmp_path, tiny):
    families.save_cogvlm(tmp_path)
    with pytest.raises(InputError, match="no tokenizer"):
        Decoder.from_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, tokenizer=tiny.folder)
    assert decoder.encode("hello") == TreeDecoder(tiny).encode("hello")

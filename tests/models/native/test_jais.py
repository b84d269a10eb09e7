import pytest

from drafthead import InputError
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import random_prompts
from tests.models import families
from tests.models.native.variants import make


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("fp16", 4e-3), ("bf16", 0.03)])
def test_alibi_keeps_its_precision_far_into_a_text(folder, dtype, most):
    base, reference = make(folder, "jais, own slopes", dtype)
    (text,) = random_prompts(800)
    expected = reference(text)[-300:]
    found = families.packed_logits(base.model, text)[-300:]
    assert (found - expected).norm() / expected.norm() < most


@pytest.mark.parametrize(
    "changes", [{"alibi_scaling": {"factor": 2}}, {"activation_function": "gelu"}]
)
def test_a_jais_that_would_run_wrongly_is_refused(folder, changes):
    families.save_jais(folder, (1, 1, 1), **changes)
    with pytest.raises(InputError, match=r"has alibi_scaling|activation 'gelu'"):
        load_pretrained(folder)

import pytest

from tests.commands.running import (
    EVAL,
    TRAIN,
    assert_one_sentence,
    command,
)


@pytest.mark.parametrize(
    ("name", "setting", "named"),
    [
        ("train", "train.max_stepz=3", "max_stepz is not a setting; the nearest is train.max_s"),
        ("train", "lr=1e-3", "the nearest is optimizer.lr"),
        ("train", "+train.max_stepz=3", "max_stepz"),
        ("train", "drafter=eagle3 drafter.norm_output=true", "write +drafter.norm_output="),
        ("train", "bench=gsm8k", "bench is not a setting"),
        ("train", "init_head=${nothing}", "nothing"),
        ("train", "+drafter.layerz=3", "layerz"),
        ("train", "drafter=redrafterr", "redrafter_attn, not 'redrafterr'"),
        ("eval", "temprature=1", "temprature is not a setting; the nearest is temperature"),
        ("eval", "-m temprature=1,2", "the nearest is temperature"),
        ("eval", "+temprature=1", "temprature"),
        ("eval", "+model.dtyp=fp16", "dtyp"),
        ("eval", "zzz=4", "--help lists them"),
        ("eval", "tree=beam tree.nodes=4", "tree.nodes is not a setting of the tree that"),
        ("eval", "tree.nodes=4,8", "add -m for a sweep"),
        ("eval", "outputs/run", "key=value pairs"),
        ("eval", "tree=16", "tree must be one of auto, beam, best_first, chain, not 16"),
        ("eval", "-m tree=16,32", "tree must be one of"),
        ("eval", "tree=[16]", "tree must be one of"),
        ("eval", 'model.chat_template_kwargs={"a":1}', "no quotes around a name"),
        ("eval", "bench=null", "bench must be one of"),
        ("train", "logger=false", "logger must be one of local, wandb, not false"),
        ("train", "experiment=1.5", "experiment must be one of"),
        ("train", "~loss.depth", "loss.depth is missing"),
        ("eval", "hydra.run.dir=${nothing}", "nothing"),
        ("eval", "~tree", "leave out ~tree"),
        ("eval", "bench.split=a(b", "needs quotes"),
    ],
)
def test_a_misspelt_key_is_an_error(tiny_folder, tmp_path, head, name, setting, named):
    usual = TRAIN if name == "train" else [*EVAL, f"head={head}"]
    outcome = command(tmp_path, name, *setting.split(), f"model.name={tiny_folder}", *usual)
    assert_one_sentence(outcome, named)

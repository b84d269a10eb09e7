import ast
import sys
from unittest.mock import Mock

import pytest

from drafthead import vllm_plugin
from drafthead.export import vllm as export
from tests.helpers import ROOT, run_python

HOOK = "vllm.v1.worker.gpu.spec_decode.speculator_config"


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", mock := Mock())
    monkeypatch.setitem(sys.modules, HOOK, mock)
    return mock


def test_it_registers_the_names_that_an_export_uses(vllm, monkeypatch):
    monkeypatch.setattr(vllm_plugin, "version", lambda name: "0.36.2+cu130")
    vllm_plugin.register()
    method, config = vllm.register_speculative_method.call_args.args
    architecture, model = vllm.ModelRegistry.register_model.call_args.args
    assert (method, architecture) == (export.PLUGIN, export.ARCHITECTURE)
    for path in (config, model):
        *module, name = path.replace(":", ".").split(".")
        tree = ast.parse(ROOT.joinpath(*module).with_suffix(".py").read_bytes())
        assert name in [node.name for node in tree.body if isinstance(node, ast.ClassDef)]


@pytest.mark.parametrize("release", ["0.35.0", "0.37.0rc1", "0.360.0", "1.36.0"])
def test_another_vllm_starts_and_is_told_the_supported_one(vllm, release, monkeypatch, caplog):
    monkeypatch.setattr(vllm_plugin, "version", lambda name: release)
    monkeypatch.setattr(vllm_plugin.logging.getLogger("drafthead"), "propagate", True)
    vllm_plugin.register()
    assert f"supports vLLM 0.36.x, so vLLM {release} lacks" in caplog.text
    assert not vllm.mock_calls


def test_finding_the_plugin_imports_neither_vllm_nor_torch():
    script = "import sys, drafthead.vllm_plugin; assert not {'vllm', 'torch'} & set(sys.modules)"
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr

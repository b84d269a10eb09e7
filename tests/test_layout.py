import ast
import inspect
import tomllib

import pytest

import drafthead
from drafthead.drafters.storage.saving import save_head
from drafthead.kernels import ops
from tests.helpers import ROOT, run_python

FOLDERS = ["configs", "kernels", "models", "drafters", "decoding", "data", "eval", "training"]
ALLOWED = {folder: set(FOLDERS[: i + 1]) for i, folder in enumerate(FOLDERS)}
ALLOWED["export"] = {"models", "drafters", "export", "vllm_plugin"}
LEAVES = {"classes", "errors", "files", "memory"}
OPS = {
    name: op.__wrapped__
    for name, op in vars(ops).items()
    if ".twins." in getattr(op, "__module__", "") and hasattr(op, "__wrapped__")
}


def imports(path):
    """Every dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def ours(path):
    return {
        name[1] if name[1:] else "drafthead" for name in imports(path) if name[0] == "drafthead"
    }


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_from_those_above_it(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        assert ours(path) <= ALLOWED[folder] | LEAVES, path


def test_the_leaves_import_only_each_other():
    assert all(ours(ROOT / f"drafthead/{leaf}.py") <= LEAVES for leaf in LEAVES)


def test_only_the_commands_know_hydra():
    paths = [path for folder in ALLOWED for path in (ROOT / folder).rglob("*.py")]
    for path in [*paths, *ROOT.glob("drafthead/*.py")]:
        assert not {name[0] for name in imports(path)} & {"hydra", "omegaconf"}, path


def test_every_folder_with_code_is_packaged_under_drafthead():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["drafthead", *path.parent.relative_to(ROOT).parts])
        for folder in ALLOWED
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(listed) == found | {
        "drafthead",
        "drafthead.commands",
        "drafthead.commands.common",
        "drafthead.testing",
        "drafthead.vllm_plugin",
    }
    assert all((ROOT / "drafthead" / folder).resolve() == ROOT / folder for folder in ALLOWED)


def test_every_public_name_loads():
    assert all(getattr(drafthead, name).__name__ == name for name in drafthead.__all__)


def test_importing_the_package_or_a_command_does_not_import_torch():
    script = "import sys, drafthead.cli, drafthead.commands.train, drafthead.commands.eval\n"
    script += "import drafthead.commands.generate; drafthead.train, drafthead.evaluate\n"
    done = run_python("-c", script + "assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr


def test_help_answers_within_a_second():
    """In the process's own time, which a busy machine does not stretch."""
    script = "import atexit, time; atexit.register(lambda: print(time.process_time()))\n"
    done = run_python("-c", script + "from drafthead.cli import main; main()", "--help")
    assert done.returncode == 0, done.stderr
    assert "generate" in done.stdout
    assert float(done.stdout.splitlines()[-1]) < 1


DECODE = """
import builtins, sys

def watched(name, globals=None, *rest, original=builtins.__import__, **more):
    if (globals or {}).get("__name__", "").startswith("drafthead"):
        assert name.split(".")[0] not in ("triton", "datasets", "hydra"), name
    return original(name, globals, *rest, **more)

builtins.__import__ = watched  # torch and transformers may import these for ends of their own
import drafthead
decoder = drafthead.Decoder.from_pretrained(sys.argv[1], head=sys.argv[2], device="cpu")
assert decoder.generate("hello", max_new_tokens=4).token_ids
assert "drafthead.kernels.fused" not in sys.modules
"""


def test_decoding_on_a_cpu_imports_neither_triton_nor_datasets(tiny, trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    done = run_python("-c", DECODE, tiny.folder, tmp_path / "head")
    assert done.returncode == 0, done.stderr


def test_a_transformers_model_loads_from_the_repository_root(tiny_folder):
    # transformers imports an unrelated `kernels`, which a regular package here would shadow.
    assert not (ROOT / "kernels/__init__.py").exists()
    script = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = run_python("-c", script, tiny_folder)
    assert done.returncode == 0, done.stderr


def test_every_twin_has_a_fused_function_with_the_same_signature():
    fused = pytest.importorskip("drafthead.kernels.fused")
    assert len(OPS) >= 14
    for name, twin in OPS.items():
        assert inspect.signature(getattr(fused, name)) == inspect.signature(twin), name

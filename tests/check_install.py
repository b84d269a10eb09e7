"""A wheel and a git URL, installed outside the checkout, train and evaluate a head.

This is slow, so pytest runs it only by name, as .ci/run does. The dependencies are borrowed from
the running environment, and nothing is downloaded.
"""

import json
import os
import shutil
import site
import subprocess
import time
import venv
from pathlib import Path

import pytest

from tests.commands.running import EVAL, TRAIN
from tests.helpers import ROOT

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]
FIND_PLUGIN = """
import importlib.metadata, sys
register = importlib.metadata.entry_points(group="vllm.general_plugins")["drafthead"].load()
assert sys.modules[register.__module__].__file__.startswith(sys.prefix)
print(register.__module__, register.__name__)
"""


def run(*words, cwd):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    environment = inherited | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, so that what is not committed yet is checked too."""
    folder, git = tmp_path / "repository", ["git", "-c", "safe.directory=*"]
    names = run(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, names.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_drafthead_does_the_main_job(source, repository, tiny_folder, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    # The .pth files in a folder that is named here are not read, so no editable install shows.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip, target = [home / "bin/python", "-m", "pip"], f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", *OFFLINE, repository, cwd=tmp_path)
        (target,) = tmp_path.glob("drafthead-*.whl")
    run(*pip, "install", "--ignore-installed", *OFFLINE, target, cwd=tmp_path)

    installed = {path.name for path in packages.iterdir() if "dist-info" not in path.name}
    assert installed == {"drafthead", "borrowed.pth"}
    package = repository / "drafthead"
    for folder, _, names in os.walk(package, followlinks=True):  # data files too
        there = packages / "drafthead" / Path(folder).relative_to(package)
        assert [name for name in names if not (there / name).is_file()] == [], folder
    shutil.rmtree(repository)

    (work := tmp_path / "work").mkdir()
    where = run(home / "bin/python", "-c", "import drafthead; print(drafthead.__file__)", cwd=work)
    assert Path(where.strip()).is_relative_to(packages)
    assert run(home / "bin/python", "-c", FIND_PLUGIN, cwd=work).split() == [
        "drafthead.vllm_plugin",
        "register",
    ]
    command, waits = home / "bin/drafthead", []
    for _ in range(3):
        started = time.perf_counter()
        assert "train" in run(command, "--help", cwd=work)
        waits.append(time.perf_counter() - started)
    assert min(waits) < 1
    run(command, "train", f"model.name={tiny_folder}", *TRAIN, "device=cpu", cwd=work)
    run(command, "eval", *EVAL, "output_dir=results", "device=cpu", cwd=work)
    results = json.loads((work / "results/results.json").read_bytes())
    assert results["equal_to_plain"] == results["prompts"] == 2
    assert results["head_parameters"] > 0

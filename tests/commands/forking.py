"""The command in processes of its own, forked from one that has done the slow imports."""

import importlib
import multiprocessing
import os
import socket
import sys
import time

import pytest

SLOW = [
    "drafthead.commands.train",
    "drafthead.data.prepare",
    "drafthead.training.trainer",
    "accelerate",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
]


def _command(folder, arguments, environment, file_limit):
    os.chdir(folder)
    os.environ.update(environment)
    with (folder / f"log{environment.get('RANK', '')}.txt").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if file_limit:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.argv = ["drafthead", *arguments, "device=cpu"]
    importlib.import_module("drafthead.cli").main()


def start(folder, *arguments, environment=None, file_limit=None):
    """What it prints goes to `folder/log.txt`, or `log0.txt` and so on with a RANK."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW)
    process = context.Process(
        target=_command, args=(folder, arguments, environment or {}, file_limit), daemon=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork
        patch.setenv("OMP_NUM_THREADS", "1")
        process.start()
    return process


def finish(process):
    process.join(300)
    process.kill()
    return process.exitcode


def wait_for(process, folder, pattern):
    deadline = time.monotonic() + 300
    while True:
        alive = process.is_alive()
        if any(folder.glob(pattern)):
            return
        assert alive
        assert time.monotonic() < deadline
        time.sleep(0.005)


def loopback():
    """The environment in which several processes meet on this machine."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


def start_two(folder, *arguments):
    shared = loopback() | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return [start(folder, *arguments, environment=shared | rank) for rank in ranks]

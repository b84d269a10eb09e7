"""A new process's time to its first token, with a cold and then a warm Triton cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from drafthead.errors import InputError
from drafthead.eval.perf.timer import Row

SCRIPT = """
import json, sys, time
marks = [time.time()]
import drafthead
drafthead.Decoder
marks.append(time.time())
settings = json.loads(sys.argv[1])
if settings["head"]:
    settings["head"] = drafthead.load_head(settings["head"], allow_code=True)
decoder = drafthead.Decoder.from_pretrained(**settings)
marks.append(time.time())
decoder.generate("Why is the sky blue?", max_new_tokens=1)
print(json.dumps([*marks, time.time()]))
"""


def time_startup(settings: Mapping[str, Any]) -> Iterator[Row]:
    """`settings` are those of `Decoder.from_pretrained`. Its head must be trusted."""
    paths = [str(Path(__file__).parents[3]), *filter(None, sys.path)]  # this very package first
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_CACHE_DIR": cache}
        for kernels in ("not compiled", "cached"):
            started, command = time.time(), [sys.executable, "-c", SCRIPT, json.dumps(settings)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise InputError(f"The new process failed: {done.stderr.strip()[-300:]}.")
            _, imported, loaded, answered = json.loads(done.stdout.splitlines()[-1])
            yield {
                "kernels": kernels,
                "imports s": imported - started,
                "loading s": loaded - imported,
                "compile, capture, prefill s": answered - loaded,
                "in all s": answered - started,
            }

import json

import pytest

from tests.helpers import run_python

cross_compile = pytest.importorskip("tests.kernels.cross_compile")


@pytest.mark.parametrize("arch", cross_compile.SHARED_MEMORY, ids="sm{}".format)
def test_the_largest_tiles_compile_and_fit_in_shared_memory(arch, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = run_python("-m", cross_compile.__name__, str(arch))
    assert done.returncode == 0, done.stderr
    assert "FP_FUSION" not in done.stderr
    needs, wgmma = json.loads(done.stdout)
    assert bool(wgmma) == (arch == 90)
    assert "delta rule" not in wgmma  # see its MAX_TILE
    assert needs.keys() == cross_compile.CASES.keys()
    budget = cross_compile.SHARED_MEMORY[arch]
    assert {case: size for case, size in needs.items() if not 0 < size <= budget} == {}

#!/usr/bin/env bash
# Install drafthead into .venv. With the argument `dev`, the test tools too.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Only a CPU build has the +cpu label, so no index can answer this with a CUDA build.
CPU_TORCH="torch==2.13.0+cpu"
CPU_INDEX="https://download.pytorch.org/whl/cpu"

extra="${1:-}"
python=.venv/bin/python
stamp=".venv/drafthead${extra:+-$extra}.stamp"
# The folder is part of it because an editable install points at the checkout.
wanted="$({ pwd -P; cat pyproject.toml scripts/setup.sh; } | cksum)"

fail() {
    echo "Error: $*" >&2
    exit 1
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

make_venv() {
    local candidates="${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}"
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} $candidates; do
        is_recent "$candidate" || continue
        if ! "$candidate" -c 'import ensurepip, venv' 2>/dev/null; then
            fail "$candidate lacks the venv module; on Debian and Ubuntu, install python3-venv."
        fi
        "$candidate" -m venv .venv || fail "$candidate could not make .venv."
        return
    done
    fail "drafthead needs Python 3.11 or later (tried: $candidates); name one with PYTHON=."
}

has_torch() {  # an older one does not count: pip would upgrade it to a CUDA build
    "$python" - 2>/dev/null <<'PYTHON'
import sys
from importlib.metadata import version

sys.exit([int(part) for part in version("torch").split(".")[:2]] < [2, 11])
PYTHON
}

install_cpu_torch() {
    echo "No NVIDIA GPU was found, so PyTorch's CPU build is installed."
    # Most indexes lack this build, and pip's error about that would only alarm.
    "$python" -m pip install "$CPU_TORCH" 2>/dev/null && return
    "$python" -m pip install "$CPU_TORCH" --index-url "$CPU_INDEX" && return
    fail "Cannot install $CPU_TORCH from pip's indexes or from $CPU_INDEX;" \
        "install a CPU build of torch 2.11 or later into .venv, then run this again."
}

if [[ -x "$python" && -f "$stamp" && "$(<"$stamp")" == "$wanted" ]]; then
    exit 0
fi

if [[ ! -x "$python" ]]; then
    rm -f .venv/drafthead*.stamp
    make_venv
fi
is_recent "$python" || fail ".venv has a Python older than 3.11; delete .venv and run this again."
if ! "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m ensurepip || fail ".venv has no pip; delete .venv and run this again."
fi

# On Linux the default torch brings Triton and gigabytes of CUDA packages.
if [[ "$(uname -s)" == Linux ]] && ! nvidia-smi >/dev/null 2>&1 && ! has_torch; then
    install_cpu_torch
fi

"$python" -m pip install -e ".${extra:+[$extra]}"
echo "$wanted" | tee "$stamp" >.venv/drafthead.stamp  # an extra includes the plain install

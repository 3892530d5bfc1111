#!/usr/bin/env bash
# Builds, in the folder given, a virtual environment in which vLLM serves on a CPU. For tests only.
set -euo pipefail
venv=${1:?Usage: install.sh DIR}
here=$(dirname "$0")

if ! cmp --silent "$here/requirements.txt" "$venv/installed.txt"; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet "$(grep '^torch==' "$here/requirements.txt")"
    # vLLM declares CUDA libraries that a CPU has no use for, so the list is complete and pip adds nothing to it.
    "$venv/bin/pip" install --quiet --no-deps --requirement "$here/requirements.txt"
    cp "$here/requirements.txt" "$venv/installed.txt"
fi

# vLLM finds a plugin by its entry point, in each of its processes.
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/cpu_kernels.py" "$packages/"
mkdir -p "$packages/cpu_kernels-0.dist-info"
printf 'Metadata-Version: 2.1\nName: cpu-kernels\nVersion: 0\n' >"$packages/cpu_kernels-0.dist-info/METADATA"
printf '[vllm.general_plugins]\ncpu_kernels = cpu_kernels:register\n' >"$packages/cpu_kernels-0.dist-info/entry_points.txt"

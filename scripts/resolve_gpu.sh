#!/usr/bin/env bash
# Resolve the bundle with all its extras, and the arguments, for Linux with CUDA. Only the wheels' metadata is fetched.
# With --update, write constraints-gpu.txt anew, keeping the versions of constraints.txt wherever vLLM allows them.
set -euo pipefail
cd "$(dirname "$0")/.."
update=$([[ ${1:-} == --update ]] && echo yes || true)
[[ $update ]] && shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/venv"
"$scratch/venv/bin/python" -m pip install --quiet uv
printf '%s\n' "$@" > "$scratch/tools.txt"

resolve() {
    "$scratch/venv/bin/uv" pip compile pyproject.toml "$scratch/tools.txt" --all-extras --quiet --no-header --no-annotate \
        --python "$scratch/venv/bin/python" --python-platform x86_64-manylinux_2_34 --cache-dir "$scratch/cache" "$@"
}

if [[ $update ]]; then
    cp constraints.txt "$scratch/pins.txt"
    resolve --python-version 3.12 --output-file "$scratch/pins.txt"
    resolve --python-version 3.11 --output-file "$scratch/pins.txt"
    {
        echo "# The versions for a machine with a GPU, where vLLM decides torch's. \`make constraints-gpu\` writes this file."
        grep == "$scratch/pins.txt"
    } > constraints-gpu.txt
fi
for version in 3.11 3.12; do
    resolve --python-version $version --constraints constraints-gpu.txt --output-file "$scratch/$version.txt"
    echo "Python $version:" $(grep -E '^(torch|vllm|transformers|megatron-core|nixl|ray)==' "$scratch/$version.txt")
done

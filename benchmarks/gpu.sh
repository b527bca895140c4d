#!/usr/bin/env bash
# Everything that needs a card, in a few minutes: `doctor --run`, the GPU tests, the PyTorch backend beside a bare loop,
# and `repotool analyze` on TorchScript, ONNX and a plan. It exits 1 if a step failed, and 3 if anything was skipped.
#
#   benchmarks/gpu.sh                 run on the GPU
#   benchmarks/gpu.sh --device cpu    the same steps on the CPU, where the GPU tests skip
#   benchmarks/gpu.sh --fetch 3.12    download wheels to .whl/, for an x86-64 machine with that Python and no network
#
# That machine must have PyTorch, numpy, pandas, onnx, onnxruntime and pytest; the wheels supply the rest but for
# TensorRT. repotool itself need not be installed.
# PYTHON names the interpreter, and OUT the folder for the log and the report.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

fetch_wheels() {
    local requirements platforms=(--platform manylinux2014_x86_64) glibc
    mapfile -t requirements < <("$python" - <<'PYTHON'
import tomllib
with open("pyproject.toml", "rb") as file:
    needed = tomllib.load(file)["project"]["dependencies"]
print(*(each for each in needed if not each.startswith(("numpy", "onnx", "pandas"))), sep="\n")
PYTHON
    )
    for glibc in 17 24 26 27 28; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
    rm -f .whl/*.whl
    "$python" -m pip download --quiet --quiet --only-binary=:all: --python-version "$1" "${platforms[@]}" --dest .whl \
        "${requirements[@]}" hypothesis pytest-timeout
    rm -f .whl/{numpy,pytest}-*.whl  # PyTorch and the installed plugins were built against the machine's own.
    du -sh .whl
}

case "${1:-} ${2:-}" in
    " " | "--device cuda") device=cuda ;;
    "--device cpu") device=cpu ;;
    "--fetch 3."*) fetch_wheels "$2"; exit ;;
    *) sed -n '5,7s/^# *//p' benchmarks/gpu.sh >&2; exit 2 ;;
esac

[[ $device == cuda ]] || export CUDA_VISIBLE_DEVICES=
out=${OUT:-repotool-results/gpu}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$out"
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

can_start() {
    "$python" -c "import analyzer.commands.analyze, embedded_server.server, hypothesis, optuna, pytest_timeout, torch"
}
if ! can_start 2>/dev/null && compgen -G ".whl/*.whl" >/dev/null; then
    "$python" -m pip install --quiet --root-user-action=ignore --no-index --no-deps --no-compile --target "$scratch/site" .whl/*.whl
    PYTHONPATH+=":$scratch/site"
fi
if ! can_start; then
    echo 'A package is missing. Run `pip install ".[gpu,torch,dev]"`, or bring wheels: benchmarks/gpu.sh --fetch 3.12' >&2
    exit 2
fi
# Without this, every GPU test would skip and the run would look like a pass.
if [[ $device == cuda ]] && ! "$python" -c \
    "import sys, torch, repotool.gpus as gpus; sys.exit(not (gpus.visible_gpus() and torch.cuda.is_available()))"; then
    echo "PyTorch and NVML must both see a GPU. To try the script without one, pass --device cpu." >&2
    exit 2
fi

summary=()
status=0
step() {
    local name=$1 result=passed
    shift
    printf '\n== %s\n' "$name" | tee -a "$out/gpu.log"
    "$python" "$@" 2>&1 | tee -a "$out/gpu.log" "$scratch/step.log" || { result="FAILED (exit status $?)"; status=1; }
    if [[ $result == passed ]] && grep -qE '^(SKIPPED|skipped|not installed) ' "$scratch/step.log"; then
        result="INCOMPLETE (the log says what was skipped)"
        ((status)) || status=3
    fi
    rm "$scratch/step.log"
    summary+=("$name: $result")
}

skip() {
    summary+=("$1: SKIPPED ($2)")
    ((status)) || status=3
}

analyze() {
    step "analyze, $1" -m repotool analyze "$2" --slo-p95 100ms --budget 60s --out "$out/$1"
}

: >"$out/gpu.log"
if [[ $device == cuda ]]; then step "doctor" -m repotool doctor --run; else skip "doctor" "no card"; fi
# Only the files that have such tests: the others may import packages that this machine lacks.
mapfile -t gpu_tests < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
step "GPU tests" -m pytest -m gpu -q -rsfE --timeout 240 -p no:cacheprovider "${gpu_tests[@]}"
step "PyTorch backend" -m benchmarks.pytorch_backend --device "$device" --repo "$scratch/models"
if [[ $device == cuda ]]; then
    step "PyTorch backend with CUDA graphs" -m benchmarks.pytorch_backend --graphs --rounds 1
fi
analyze pytorch "$scratch/models"
"$python" -c "import onnx, sys; from sample_repos.dense import *; onnx.save(dense_network(LAYER_WIDTHS['ranker']), sys.argv[1])" \
    "$scratch/ranker.onnx"
analyze onnx "$scratch/ranker.onnx"
if [[ $device == cuda ]] && "$python" -c "import tensorrt" 2>/dev/null; then
    step "build-engine" -m repotool build-engine "$scratch/ranker.onnx" --fp16 --repo "$scratch/plans"
    analyze tensorrt "$scratch/plans"
else
    skip "build-engine, and analyze on its plan" "needs TensorRT and a card"
fi

printf '\n' && printf '%s\n' "${summary[@]}" "The log and the report are in $out." | tee -a "$out/gpu.log"
exit "$status"

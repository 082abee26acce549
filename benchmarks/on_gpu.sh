#!/usr/bin/env bash
# The most useful 45 minutes on one GPU: the CUDA tests, the timings, then digits and CIFAR-10 at the paper's scale.
# Usage: benchmarks/on_gpu.sh [STAGE...]   The stages are tests, speed, digits and cifar, and all run by default.
# digits and cifar keep their finished runs when time is up, and go on when they are started again.
set -uo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}" out="${OUT:-runs}" workers="${WORKERS:-8}"
paper=(--scale paper --device cuda --out "$out" --workers "$workers" --seeds 3)

# timeout moves its command to a new process group, which Ctrl-C does not reach.
trap 'kill $(jobs -p) 2>/dev/null; wait; exit 130' INT TERM
within() {
  timeout "$1" "$python" "${@:2}" &
  wait $!
  local status=$?
  [ "$status" = 124 ] && echo "Stopped after $1: ${*:2}"
  return "$status"
}
resumable() {
  within "$@"
  local status=$?
  [ "$status" = 124 ] || return "$status"
  "$python" "$2" --report --scale paper --out "$out"
}
tests() { within 5m -m pytest -q -m cuda; }
speed() { within 8m benchmarks/speed.py --device cuda --out "$out"; }
digits() { resumable 16m benchmarks/zsda_digits.py "${paper[@]}" --only ": uniformity" ": feature L2"; }
cifar() { resumable 16m benchmarks/ood_cifar.py "${paper[@]}" --only ResNet-18; }

stages=("$@")
[ $# = 0 ] && stages=(tests speed digits cifar)
for stage in "${stages[@]}"; do
  [[ "$stage" =~ ^(tests|speed|digits|cifar)$ ]] || { echo "$stage is no stage. Choose tests, speed, digits or cifar." >&2; exit 2; }
done
"$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" ||
  { echo "$python finds no GPU. Set PYTHON to one whose torch has CUDA, or use --scale cpu." >&2; exit 2; }

failed=0
for stage in "${stages[@]}"; do
  "$stage" || failed=1
done
exit "$failed"

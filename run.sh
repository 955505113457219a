#!/usr/bin/env bash
# ./run.sh                 trains on built-in data
# ./run.sh test [--quick]  runs the linters and the tests; further arguments go to pytest
# ./run.sh docs            builds the manual, with its API and config references, in site/
# ./run.sh accept          checks and times this machine's devices, and writes a report
# ./run.sh wheels          gathers what a machine with no network needs for the set-up
# ./run.sh ARGS...         runs `haiku-models ARGS...` in the current folder
# Each first sets up .venv, if that is missing, unfinished or out of date.
set -euo pipefail

script=${BASH_SOURCE[0]}
if [ -L "$script" ]; then
  script=$(python3 -c 'import os, sys; print(os.path.realpath(sys.argv[1]))' "$script")
fi
root=$(CDPATH='' cd -- "$(dirname -- "$script")" && pwd -P)
venv=$root/.venv
stamp=$venv/set-up-for

# Prints the extra that suits the NVIDIA driver, if there is one. CUDA 13 needs driver 580, and has
# dropped the GPUs before compute capability 7.5.
cuda_extra() {
  command -v nvidia-smi >/dev/null || return 0
  local gpus
  gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader) || return 0
  echo "$gpus" | awk -F ', ' '
    /^[0-9]/ { found = 1; if (int($1) < 580 || $2 < 7.5) old = 1 }
    END { if (found) print (old ? "cuda12" : "cuda13") }'
}

# An environment holds absolute paths, so a moved checkout needs a new one.
wanted="$root $(cat "$root/pyproject.toml" "$root/setup.py" | cksum)"

is_ready() {
  [ -x "$venv/bin/python" ] && [ -x "$venv/bin/haiku-models" ] &&
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] &&
    # A cluster's login node has no GPU, and may have made the environment that its jobs share.
    { [ -e "$venv/has-cuda" ] || [ -z "$(cuda_extra)" ]; }
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check --no-compile "$@"
}

install_from_index() {
  local cuda environments=atari,box2d,brax,jumanji,minari,minigrid,mujoco,pettingzoo,pgx,playground,rl
  cuda=$(cuda_extra)
  pip_install --editable "${root}[$environments,crystals,molecules,onnx,optuna,video,test${cuda:+,$cuda}]"
}

# What the wheels do not bring comes from python3's own packages, which may be an environment's.
install_from_wheels() {
  local packages
  packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  pip_install --no-index --no-deps "$root"/wheels/*.whl &&
    python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' >"$packages/machine.pth" &&
    pip_install --no-index --no-deps --no-build-isolation --editable "$root"
}

# The machine that gathered them has a network.
has_wheels() {
  [ -d "$root/wheels" ] && [ "$(cat "$root/wheels/gathered-on" 2>/dev/null)" != "$(uname -n)" ]
}

set_up() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "run.sh: needs python3, 3.11 or later; found: $(python3 --version 2>&1)" >&2
    exit 2
  fi
  # Jobs launched together take turns. The lock goes with the shell's descriptor, however it ends.
  exec 9>"$root/.venv.lock"
  python3 -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
  if ! is_ready; then
    echo "Setting up $venv (once; it takes a few minutes)." >&2
    # The stamp is written last. Without it, a package may be half installed: start clean.
    if [ ! -x "$venv/bin/python" ] || [[ "$(cat "$stamp" 2>/dev/null)" != "$root "* ]]; then
      python3 -m venv --clear "$venv" >&2
    fi
    rm -f "$stamp"
    local install=install_from_index
    if has_wheels; then
      install=install_from_wheels
    fi
    if ! "$install" >"$venv/set-up.log" 2>&1; then
      tail -n 20 "$venv/set-up.log" >&2
      echo "run.sh: the set-up failed; see $venv/set-up.log. Run it again to retry." >&2
      exit 1
    fi
    # pip would do this on one core, and for the packages' own tests too. It only saves time later.
    "$venv/bin/python" -m compileall -qq -j 0 -x '/site-packages/.*/tests/' "$venv/lib" >&2 || true
    [ -z "$(cuda_extra)" ] || touch "$venv/has-cuda"
    echo "$wanted" >"$stamp"
  fi
  exec 9>&-
}

# Installs an extra that few commands need, once.
add_extra() {
  [ "$(cat "$venv/$1-for" 2>/dev/null)" != "$wanted" ] || return 0
  local packages
  read -ra packages < <(python3 -c 'import sys, tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])' "$1")
  if pip_install "${packages[@]}" >>"$venv/set-up.log" 2>&1; then
    echo "$wanted" >"$venv/$1-for"
  else
    echo "run.sh: could not install the $1 extra; see $venv/set-up.log." >&2
  fi
}

# What only the tests need: the packages of the manual and its examples, and the compiler for GPUs.
add_test_tools() {
  add_extra examples
  add_extra docs
  "$venv/bin/python" -c 'from haiku_models.planning import compiler; compiler.use()' || true
}

if [ "${1:-}" = wheels ]; then
  shift
  exec python3 "$root/benchmarks/wheels.py" "$@"
fi

is_ready || set_up

if [ $# -eq 0 ]; then
  set -- train --config=table_mlp --config.data.path=builtin:terrain
elif [ "$1" = accept ]; then
  shift
  PYTHONPATH=$root/benchmarks${PYTHONPATH:+:$PYTHONPATH} exec "$venv/bin/python" -P -m accept "$@"
elif [ "$1" = docs ]; then
  shift
  cd "$root"
  add_extra docs
  exec "$venv/bin/mkdocs" build --strict "$@"
elif [ "$1" = test ]; then
  shift
  if [ "${1:-}" = --quick ]; then
    shift
    set -- -m "not slow" "$@"
  fi
  cd "$root"
  add_test_tools &
  "$venv/bin/ruff" check .
  "$venv/bin/ruff" format --check .
  wait
  # These two are slow, so they use the time in which a test waits. Their findings come last.
  findings=$(mktemp)
  trap 'rm -f "$findings"' EXIT
  { "$venv/bin/mypy" && "$venv/bin/lint-imports"; } >"$findings" 2>&1 &
  linters=$!
  status=0
  # Without bytecode, each worker and each process that it starts would compile the sources again.
  PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -m pytest \
    --numprocesses=2 --dist=loadgroup --no-loadscope-reorder "$@" || status=$?
  wait "$linters" || status=$?
  cat "$findings"
  exit "$status"
fi
exec "$venv/bin/haiku-models" "$@"

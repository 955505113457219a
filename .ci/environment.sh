# Sourced by the checks of other versions. It leaves them in a scratch folder that has uv.
# Their argument names a virtual environment to keep between runs.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
venv=$(realpath -m "${1:-$scratch/venv}")

python3 -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet --disable-pip-version-check uv
if index=${PIP_INDEX_URL:-$("$scratch/tools/bin/pip" config get global.index-url 2>/dev/null)}; then
  export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index} # uv does not read pip's settings.
fi
export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=180 PYTHONDONTWRITEBYTECODE= HAIKU_MODELS_CACHE=$scratch/cache

uv() {
  "$scratch/tools/bin/uv" --quiet "$@"
}

# Prints the path of a Python of this version. pyenv's shims run only the version that is selected.
find_python() {
  local python
  for python in "python$1" "$(pyenv root 2>/dev/null || echo ~/.pyenv)/versions/$1".*/bin/python; do
    "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && return
  done
  if micromamba create --quiet --yes --prefix "$venv-python" --channel conda-forge "python=$1" >&2; then
    echo "$venv-python/bin/python"
  elif uv python install --no-bin --install-dir "$venv-python" "$1" >&2; then
    echo "$venv-python/cpython-$1".*/bin/python
  else
    echo "error: found no Python $1, and could not install one." >&2
    return 1
  fi
}

# Makes the environment with Python $1, and installs the package. The other arguments are uv's.
install() {
  local python
  python=$(find_python "$1")
  shift
  mkdir "$scratch/source" # A build writes into the folder that it is given.
  cp -R "$root"/{haiku_models,configs,experiments,pyproject.toml,setup.py,README.md,LICENSE} "$scratch/source"
  uv venv --allow-existing --python "$python" "$venv"
  uv pip install --python "$venv" --upgrade --requirements "$scratch/source/pyproject.toml" "$@"
  uv pip install --python "$venv" --no-deps --reinstall "$scratch/source"
}

mkdir "$scratch/work"
cd "$scratch/work"

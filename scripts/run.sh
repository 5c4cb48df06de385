#!/usr/bin/env bash
# Run a command on this checkout's code, in an environment that has Detectron2. See docs/install.md.
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 COMMAND [ARGUMENT...]    for example: $0 ismt --help" >&2
  exit 2
fi
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ismt

# Print the active Python's path if it has Detectron2. A mere folder of that name, such as a clone, has no origin.
active_python() {
  "$(command -v python || command -v python3)" -c '
import importlib.util, sys
assert importlib.util.find_spec("detectron2").origin
print(sys.executable)' 2>/dev/null
}

# As in conda, CONDA_OVERRIDE_CUDA stands in for the driver, and an empty one hides it.
wants_cuda() {
  if [[ ${CONDA_OVERRIDE_CUDA+set} ]]; then [[ $CONDA_OVERRIDE_CUDA ]]; else nvidia-smi -L &>/dev/null; fi
}

build_with_conda() {
  local tool=$1 folder=$2 build=$3
  cp "$root/environment.yml" "$folder"
  # Asked for outright, or the solver may settle for a build that leaves the GPU idle.
  [[ $build == cpu ]] || printf '\n  - pytorch=*=cuda*\n' >>"$folder/environment.yml"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create --prefix "$folder/env" --file "$folder/environment.yml"
}

build_with_pip() {
  local pip=("$1/env/bin/python" -m pip)
  python3 -m venv "$1/env"
  "${pip[@]}" install "${root}[test]" ninja 'setuptools<82' wheel
  "${pip[@]}" uninstall --yes ismt # only its dependencies were wanted: each checkout runs its own code
  "${pip[@]}" install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git
}

# Each build has a folder of its own, and a link to it appears once it is whole. So a half-built one is never used.
make_environment() (
  link=$1 build=$2
  mkdir -p "$cache"
  exec 9>"$link.lock"
  flock 9 2>/dev/null || true # where there are no locks, simultaneous calls each build, and the first to end wins
  [[ ! -x $link/bin/python ]] || exit 0
  rm -f "$link"
  echo "Building ISMT's $build environment in $cache. This is done once, and needs the network."
  folder=$(mktemp -d "$link.XXXXXX")
  trap '[[ $link -ef $folder/env ]] || rm -rf "$folder"' EXIT
  if tool=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | sed -n 1p) || [[ $tool ]]; then
    build_with_conda "$tool" "$folder" "$build"
  else
    build_with_pip "$folder"
  fi
  ln -sn "$folder/env" "$link" 2>/dev/null || [[ -x $link/bin/python ]]
)

if ! python=$(active_python); then
  stem=$cache/env-$(uname -m)-$(cksum <"$root/environment.yml" | cut -d ' ' -f 1)
  # A CUDA build runs on CPUs too, so a cluster's login node and its GPU nodes share one.
  if [[ -x $stem-cuda/bin/python ]] || wants_cuda; then build=cuda; else build=cpu; fi
  [[ -x $stem-$build/bin/python ]] || make_environment "$stem-$build" "$build" </dev/null >&2
  python=$(readlink "$stem-$build")/bin/python
  export PYTHONNOUSERSITE=1
fi

export PATH=${python%/*}:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
case $1 in
  python) exec "$python" "${@:2}" ;;
  # -P keeps the current directory, which may be another checkout, off the import path.
  ismt) exec "$python" -P -m ismt.cli.main "${@:2}" ;;
  *) exec "$@" ;;
esac

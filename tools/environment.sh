# Sourced by the scripts in tools/ and by .ci/run: installs what they need, and runs pytest.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# install_system PACKAGE...: installs those that are missing, on Debian and Ubuntu.
install_system() {
  local package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. Install your system's equivalents of: $*" >&2
    return
  fi
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  echo "Installing system packages with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# install_python EXTRAS: installs lazyml into .venv, again only when its description has changed.
install_python() {
  local python=${PYTHON:-python3} stamp=".venv/installed-$1"
  if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "lazyml needs Python 3.10 or newer")'
    "$python" -c 'import ensurepip' 2>/dev/null || install_system python3-venv
    "$python" -m venv .venv
  fi
  export PATH="$PWD/.venv/bin:$PATH"
  if ! cat pyproject.toml setup.py | cmp -s - "$stamp"; then
    echo "Installing lazyml[$1] into .venv"
    pip install --quiet --disable-pip-version-check --no-compile --editable ".[$1]"
    mend_torchvision
    cat pyproject.toml setup.py >"$stamp"
  fi
  # pip compiled nothing, so Python must be free to keep the bytecode of what is used.
  unset PYTHONDONTWRITEBYTECODE
}

# PyPI's torchvision is built for CUDA. Beside PyTorch's CPU build its operators do not load, and its
# import fails on describing two of them, which takes timm and transformers down too. No test needs them.
mend_torchvision() {
  local file
  for file in .venv/lib/*/site-packages/torchvision/_meta_registrations.py; do
    [ ! -f "$file" ] || python -c 'import torchvision' 2>/dev/null ||
      sed -i -E '/register_fake\("torchvision::q?nms"\)/d' "$file"
  done
}

# install_conda FOLDER PACKAGE...: makes an environment of conda-forge's packages.
install_conda() {
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

need_micromamba() {
  command -v micromamba >/dev/null && return
  echo "$0 installs packages from conda-forge, and needs micromamba on the PATH for that." >&2
  exit 1
}

# run_pytest ARGUMENT...: runs the tests with a software Vulkan driver at hand, and ends the script.
run_pytest() {
  install_system libvulkan1 mesa-vulkan-drivers vulkan-validationlayers graphviz
  # Whatever the validation layer prints fails the test that provoked it.
  export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
  export VK_LAYER_ENABLES=VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
  # There is a worker per core, so each keeps to one thread.
  export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 LP_NUM_THREADS=1 POCL_MAX_PTHREAD_COUNT=1
  # The software driver would spend longer in LLVM's optimiser than in the kernels. Empty turns it on.
  export GALLIVM_PERF=${GALLIVM_PERF-nopt}
  exec pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
}

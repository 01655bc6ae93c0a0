#!/usr/bin/env bash
# Installs a wheel built from the sdist, and then the last commit through git. Each goes into a fresh
# environment with neither PyTorch nor MPI, and must run the main example and the command line
# from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONSAFEPATH LD_LIBRARY_PATH
cp "$checkout/examples/moe_dispatch.py" .

fail() {
  echo "test-install: $1" >&2
  exit 1
}

install_and_run() {
  echo "== pip install $2"
  "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/pip" install --quiet "$2"
  if "$1/bin/pip" freeze | grep -iE '^(torch|mpi4py)\b'; then fail "an optional package was installed"; fi
  "$1/bin/pyhccl-aiv" run -n 4 moe_dispatch.py | grep "came back right"
  "$1/bin/pyhccl-aiv" doctor | tail -n 1
  "$1/bin/pyhccl-aiv" moe plan --output_dir "$1/images" >/dev/null
  "$1/bin/pyhccl-aiv" moe verify "$1/images" | tail -n 1
}

"${PYTHON:-python3}" -m venv builder
builder/bin/pip install --quiet build
# With neither --sdist nor --wheel, it builds the wheel from the sdist.
builder/bin/python -m build --outdir dist -Cbuild.verbose=true "$checkout" >build.log 2>&1 ||
  fail "the build failed: $(tail -n 40 build.log)"
grep -q -- "-std=.*20" build.log || fail "the build log shows no compiler commands"
if grep -m 1 -E -- "-m(arch|tune|cpu)=native" build.log; then fail "the wheel depends on this machine's CPU"; fi

install_and_run from_wheel dist/*.whl
install_and_run from_git "git+file://$checkout"

echo "== import from the checkout's root"
if message=$(cd "$checkout" && "$scratch/from_wheel/bin/python" -B -c "import pyhccl_aiv" 2>&1); then
  fail "the source tree was imported without its extension"
fi
grep "ImportError: Python found pyhccl_aiv's source tree" <<<"$message" || fail "$message"

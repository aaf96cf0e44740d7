#!/usr/bin/env bash
# Runs the tests on the newest and the oldest versions of Python and the frameworks that we state.
# Give the names of some environments to run those alone. pyproject.toml lists their packages.
set -euo pipefail
cd "$(dirname "$0")/.."

cache="$HOME/.cache/oarlock"
# What depends on the version of Python or NumPy, and takes seconds.
smoke=$(echo tests/python/test_{arrays,cli,packed_weight,released,sparse,stored}.py)
each_operator="-k 'bits_of_numpys or finite_differences'"
# PyTorch Geometric 2.8 cannot make a layer on Python 3.15, so its tests go with Paddle's. So do
# those of sentence-transformers.
with_paddle=$(grep -lE '^import paddle|torch_geometric|^from sentence_' tests/frameworks/test_*.py | xargs)

install_python() {
  test -x "$cache/python$1/bin/python" ||
    micromamba create --yes --quiet --prefix "$cache/python$1" --channel conda-forge "python=$1"
}

# use GROUP PYTHON [PYTHON THAT BUILDS]: later calls of make work in that environment.
use() {
  local builder=${3:-$2}
  echo "-- $1, on Python $2, with the module that Python $builder built"
  install_python "$2"
  install_python "$builder"
  export PEERS="$cache/$1-$2" PEERS_GROUP=$1 PEERS_PYTHON="$cache/python$2/bin/python"
  export BUILDER="$cache/builder-$builder" BUILDER_PYTHON="$cache/python$builder/bin/python"
  make --no-print-directory --silent frameworks
}

# run TESTS [PYTEST'S OPTIONS]
run() {
  make --no-print-directory --silent --assume-old=frameworks test-frameworks TESTS="$1" ARGS="${2:-}"
}

# Each of these two is the newest Python for which all its frameworks have wheels. They
# share one module, for the stable ABI.
newest() {
  use newest 3.15 3.12
  run tests/frameworks "$(xargs printf -- '--ignore=%s ' <<<"$with_paddle")"
  run "$smoke"
}

paddle() {
  use frameworks 3.13 3.12
  run "$with_paddle"
  make --no-print-directory --assume-old=frameworks test-gpu-emulated ARGS=
}

oldest() {
  use oldest 3.10
  run "$smoke"
  run tests/frameworks/test_paddle.py "$each_operator"
  run "$(echo tests/frameworks/test_{released_modules,torch_modules,torch_values}.py)"
  run tests/frameworks/test_torch.py "$each_operator"
  run tests/frameworks/test_flex.py "-k 'not random_rule'"
  run "$(echo tests/frameworks/test_transformers*.py)" \
    "-k '(same_logits and not compiled) or continued_as or reloaded or replay'"
}

# JAX takes a newer Python and NumPy than the others.
oldest_jax() {
  use oldest-jax 3.11
  run tests/frameworks/test_jax.py "$each_operator"
}

[[ $# -gt 0 ]] || set -- newest paddle oldest oldest_jax
for environment in "$@"; do
  "$environment"
done

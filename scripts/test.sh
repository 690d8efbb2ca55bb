#!/usr/bin/env bash
# Set up what the tests need, then run them. docs/testing.md describes the tiers.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
venv=$root/.venv-test
. "$root/scripts/venv.sh"
. "$root/scripts/test-tools.sh"
cd "$root"

yes=false
arguments=()
for argument in "$@"; do
    if [ "$argument" = --yes ]; then yes=true; else arguments+=("$argument"); fi
done
set -- "${arguments[@]}"

tier=${1:-all}
case $tier in
    all | fast | rest | slow | setup | gpu | gpu-pack) ;;
    *)
        echo "usage: $0 [all|fast|rest|slow|setup|gpu|gpu-pack] [--yes] [PYTEST_OPTION...]" >&2
        exit 2
        ;;
esac
[ $# = 0 ] || shift

packed=$root/build/gpu-engine
if [ "$tier" = gpu ] && [ -d "$packed" ]; then
    # A machine without a network: its own Python and PyTorch, with the engine that `gpu-pack` made.
    site=${TMPDIR:-/tmp}/sparkserve-gpu-engine-$(id -u)
    export PYTHONPATH=$site:$root/entrypoint:$root/mods PYTHONPYCACHEPREFIX=$site-bytecode PATH=$site/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE
    python3 scripts/gpu/unpack.py "$packed" "$site"
    exec python3 -m pytest tests/gpu "$@"
fi

ensure_venv "$venv" dev
export PATH=$venv/bin:$PATH

case $tier in
    gpu-pack) exec python scripts/gpu/pack.py "$packed" ;;
    gpu)
        python scripts/link_engine.py
        exec pytest tests/gpu "$@"
        ;;
esac

if [ "$tier" = all ] || [ "$tier" = fast ]; then
    ruff check .
    ruff format --check .
    lint-imports --no-logo
    mypy
fi
if [ "$tier" != fast ]; then
    plan_container_tools "$yes"
    ensure_container_tools &
    tools=$!
    python scripts/link_engine.py
    wait "$tools"
fi

case $tier in
    fast | slow) exec pytest "tests/$tier" "$@" ;;
    setup) exit ;;
esac

# The container tests begin with a long image build, so they run beside the others and report afterwards.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
pytest tests/containers -p no:cacheprovider "$@" >"$log" 2>&1 &
lane=$!
others=0 containers=0
folders=(tests/integration tests/engine)
[ "$tier" = rest ] || folders=(tests/fast "${folders[@]}")
pytest "${folders[@]}" "$@" || others=$?
echo "Waiting for the container tests, which write to $log..."
wait "$lane" || containers=$?
cat "$log"

# 5 is pytest's "no tests": with -k, one of the two may have none.
case $others,$containers in
    0,0 | 0,5 | 5,0) ;;
    *) exit 1 ;;
esac

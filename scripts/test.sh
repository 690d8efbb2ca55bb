#!/usr/bin/env bash
# Set up what the tests need, then run them. docs/testing.md describes the tiers.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
venv=$root/.venv-test
. "$root/scripts/venv.sh"
. "$root/scripts/test-tools.sh"
cd "$root"

tier=${1:-all}
case $tier in
    fast) folders=(tests/fast) ;;
    all) folders=(tests/fast tests/integration tests/engine tests/containers) ;;
    slow) folders=(tests/slow) ;;
    setup) ;;
    *)
        echo "usage: $0 [all|fast|slow|setup] [PYTEST_OPTION...]" >&2
        exit 2
        ;;
esac
[ $# = 0 ] || shift

ensure_venv "$venv" dev
export PATH=$venv/bin:$PATH

if [ "$tier" = all ] || [ "$tier" = fast ]; then
    ruff check .
    ruff format --check .
    mypy
fi
if [ "$tier" != fast ]; then
    ensure_container_tools &
    tools=$!
    python scripts/link_engine.py
    wait "$tools"
fi
[ "$tier" = setup ] || exec pytest "${folders[@]}" "$@"

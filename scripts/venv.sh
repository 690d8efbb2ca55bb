# shellcheck shell=sh
# Sourced, with $root set. `ensure_venv FOLDER [EXTRA]` makes a venv that runs the checkout's sparkserve.

ensure_venv() {
    venv_is_current "$1" && return
    mkdir -p "$1" || die "cannot write to ${root:?}" "Clone the repository into a folder of your own."
    (
        if command -v flock >/dev/null; then flock 9; fi
        venv_is_current "$1" || make_venv "$@"
    ) 9>"$1/setup.lock" >&2
}

venv_is_current() {
    [ -x "$1/bin/python" ] && [ -f "$1/ready" ] && read -r made_for <"$1/ready" && [ "$made_for" = "$root" ] &&
        [ ! "$root/pyproject.toml" -nt "$1/ready" ] && [ ! "$root/wheels.lock" -nt "$1/ready" ]
}

die() {
    printf 'error: %s\n  fix: %s\n' "$1" "$2" >&2
    exit 1
}

# The lock has wheels for 3.11 and 3.12, so those come first.
find_python() {
    for python in python3 python3.12 python3.11; do
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && return
    done
    python=python3
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    command -v uv >/dev/null && uv python install --no-bin 3.12 && python=$(uv python find 3.12)
}

make_venv() {
    echo "Setting up $1 (once)..."
    rm -rf "$1/ready" "${1:?}/bin" "${1:?}/lib"
    find_python || die "sparkserve needs Python 3.11 or newer" "Install python3, or uv, which can fetch it."
    "$python" -m venv --without-pip "$1"
    "$1/bin/python" "$root/scripts/requirements.py" "$1" ${2:+"$2"}
    set -- "$1" --quiet --requirement "$1/requirements.txt" --constraint "$1/constraints.txt"
    folder=$1
    shift
    if "$folder/bin/python" -m ensurepip >/dev/null 2>&1; then
        "$folder/bin/python" -m pip install --disable-pip-version-check "$@"
    elif "$python" -m pip --version >/dev/null 2>&1; then
        "$python" -m pip --python "$folder/bin/python" install --disable-pip-version-check "$@"
    elif command -v uv >/dev/null; then
        uv pip install --compile-bytecode --python "$folder/bin/python" "$@"
    else
        die "$python has no pip" "Run: sudo apt install python3-venv"
    fi || die "could not install sparkserve's libraries" "Check the network and your pip settings, then try again."
    echo "$root" >"$folder/ready"
}

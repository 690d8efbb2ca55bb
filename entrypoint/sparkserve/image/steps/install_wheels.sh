# Install /build/wheels.lock into /opt/venv, and record what that left on disk.
set -eu
umask 022
steps=$(dirname "$0")

# `sparkserve image build` stages the wheelhouse beside this script. A plain `docker compose build` downloads.
if [ -d "$steps/wheels" ]; then
    pauses=
    set -- --no-index --find-links "$steps/wheels" --no-cache-dir
else
    # One broken transfer ends pip. Its cache keeps the finished wheels for the next try.
    pauses="2 15 60 120"
    set -- --cache-dir /tmp/installer/cache
    [ ! -s /run/secrets/ca-bundle ] || set -- "$@" --cert /run/secrets/ca-bundle
fi

# pip, not a parallel installer: where two wheels own one path, the same one must win every time.
python3 -m venv /tmp/installer
python3 -m venv --without-pip /opt/venv
for pause in $pauses none; do
    /tmp/installer/bin/pip --python /opt/venv/bin/python install "$@" --requirement /build/wheels.lock \
        --require-hashes --no-deps --only-binary :all: --no-compile --timeout 180 \
        --no-warn-script-location --disable-pip-version-check --progress-bar off && break
    [ "$pause" != none ] || exit 1
    echo "pip failed; trying again in $pause s"
    sleep "$pause"
done
rm -rf /tmp/installer

echo "Compiling bytecode"
/opt/venv/bin/python -B -S "$steps/bytecode.py" /opt/venv/lib

echo "Recording the installed files"
mkdir -p /opt/inventory
python3 -B -I -S "$steps/inventory.py" /opt/venv >/opt/inventory/engine.jsonl

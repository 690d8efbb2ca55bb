#!/usr/bin/env bash
# Make a base image for the CPU demo on a machine that cannot reach an image registry.
# It is this machine's own Debian release, from the mirror in its apt settings, with its CA certificates.
set -euo pipefail

tag=sparkserve-base:local
packages=ca-certificates,g++,libnuma1,python3,python3-dev,python3-venv

fail() {
    printf 'error: %s\n  fix: %s\n' "$1" "$2" >&2
    exit 1
}

usage="usage: $0 [--force] [TAG]   (default tag: $tag; an existing image is kept unless --force is given)"
force=false
for argument in "$@"; do
    case $argument in
        --force) force=true ;;
        -h | --help) echo "$usage" && exit 0 ;;
        -*) echo "$usage" >&2 && exit 2 ;;
        *) tag=$argument ;;
    esac
done

docker version >/dev/null 2>&1 || fail "no Docker engine answers" "Start Docker, and check that 'docker version' works."
if ! $force && docker image inspect "$tag" >/dev/null 2>&1; then
    echo "$tag"
    exit 0
fi
PATH=$PATH:/usr/sbin
command -v debootstrap >/dev/null || fail "debootstrap is not installed" "sudo apt-get install debootstrap"
[ "$(id -u)" = 0 ] || fail "debootstrap needs root" "sudo $0 $*"

suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016  # apt expands these fields
mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
    awk -v suite="$suite" '!found && $1 == suite && $2 == "main" && $3 ~ /^(https?|file):/ { print $3; found = 1 }')
[ -n "$mirror" ] || fail "apt has no source for '$suite main'" "Add one under /etc/apt/sources.list.d."

proxy=
eval "$(apt-config shell proxy Acquire::http::Proxy)"
[ -z "$proxy" ] || export http_proxy=$proxy

# Ubuntu keeps python3-venv in universe.
components=main
if grep -qx 'ID=ubuntu' /etc/os-release; then components=main,universe; fi

root=$(mktemp -d /var/tmp/sparkserve-base.XXXXXX)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
echo "Making $tag from $suite's packages..." >&2
debootstrap --variant=minbase --components="$components" --include="$packages" "$suite" "$root" "$mirror" |
    sed '/^I: /d' >&2

# A mirror or proxy with a private authority must work inside the image too. The second copy survives
# `update-ca-certificates`.
install -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
install -m 644 /etc/ssl/certs/ca-certificates.crt "$root/usr/local/share/ca-certificates/build-machine.crt"
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*

tar -C "$root" --one-file-system -c . | docker import \
    --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
    --change 'ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt' \
    --change 'ENV REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt' \
    --change 'CMD ["bash"]' - "$tag" >&2
echo "$tag"

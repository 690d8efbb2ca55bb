# shellcheck shell=bash
# Sourced by `test.sh`, with $root set: install the programs that the container tests need and this machine lacks.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

is_installed() {
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# `agreed YES CHANGE...` lists the changes, and succeeds if YES is true or the person at the terminal agrees.
agreed() {
    local yes=$1 answer
    shift
    echo "The container tests need these changes to this machine, made as root (through sudo, if need be):"
    printf '  - %s\n' "$@"
    if $yes; then return 0; fi
    if [ ! -t 0 ]; then
        echo "There is no terminal to ask on."
        return 1
    fi
    read -r -p "Make them? [y/N] " answer && [[ $answer = [yY] || $answer = [yY][eE][sS] ]]
}

# `plan_container_tools YES` finds what needs root, and asks. It changes nothing: `ensure_container_tools` does.
plan_container_tools() {
    has_docker=true packages=() mask_ssh=false make_base=false
    if ! docker version >/dev/null 2>&1; then
        echo "No Docker engine answers, so the container tests will skip."
        has_docker=false
        return
    fi

    local package changes=()
    for package in debootstrap iproute2 iputils-ping openssh-client; do
        is_installed "$package" || packages+=("$package")
    done
    # For the tests of the gateway's page.
    command -v chromium >/dev/null || command -v google-chrome >/dev/null || packages+=(chromium)
    if [ ! -x /usr/sbin/sshd ]; then
        packages+=(openssh-server)
        # The cluster tests start an sshd of their own. With the package's service masked, no port opens.
        if [ -d /run/systemd/system ]; then mask_ssh=true; fi
    fi
    docker image inspect sparkserve-base:local >/dev/null 2>&1 || make_base=true

    if [ ${#packages[@]} != 0 ]; then changes+=("install ${packages[*]} with apt"); fi
    if $mask_ssh; then changes+=("mask ssh.service and ssh.socket, which stay masked afterwards"); fi
    if $make_base; then changes+=("make the image sparkserve-base:local with debootstrap"); fi
    if [ ${#changes[@]} = 0 ] || agreed "$1" "${changes[@]}"; then return; fi

    local reason="scripts/test.sh was not allowed to use root; --yes allows it"
    if $make_base; then
        echo "Skipping these changes, and every test that needs Docker. --yes allows them."
        export SPARKSERVE_TEST_SKIP_DOCKER=$reason
        has_docker=false
    else
        echo "Skipping these changes, and the tests of several nodes in containers. --yes allows them."
        export SPARKSERVE_TEST_SKIP_NODES=$reason
    fi
    packages=() mask_ssh=false make_base=false
}

install_debian_packages() {
    echo "Installing $*..."
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 apt-get install -qq -y --no-install-recommends "$@"
}

ensure_docker_plugin() {
    docker "$1" version >/dev/null 2>&1 && return
    command -v micromamba >/dev/null ||
        die "Docker has no $1 plugin" "Install docker-$1-plugin, or micromamba so that this script can fetch it."
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/sparkserve/tools/$1 plugins=${DOCKER_CONFIG:-$HOME/.docker}/cli-plugins
    echo "Installing docker-$1 $2 from conda-forge into $plugins..."
    micromamba create -q -y -p "$prefix" -c conda-forge "docker-$1=$2"
    mkdir -p "$plugins"
    ln -sf "$prefix/bin/docker-$1" "$plugins/docker-$1"
    docker "$1" version
}

ensure_container_tools() {
    $has_docker || return 0
    ensure_docker_plugin compose 2.40.1
    ensure_docker_plugin buildx 0.29
    if [ ${#packages[@]} != 0 ]; then
        command -v apt-get >/dev/null || die "the container tests need Debian or Ubuntu" "Run: scripts/test.sh fast"
        if $mask_ssh; then as_root systemctl mask ssh.service ssh.socket; fi
        install_debian_packages "${packages[@]}"
    fi
    if $make_base; then as_root "${root:?}/scripts/make-base-image.sh" >/dev/null; fi
}

# Sourced by `test.sh`: install the programs that the container tests need and this machine lacks.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

ensure_debian_packages() {
    local missing=() package
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} != 0 ] || return 0
    command -v apt-get >/dev/null || die "the container tests need Debian or Ubuntu" "Run: scripts/test.sh fast"
    echo "Installing ${missing[*]}..."
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# The cluster tests start an sshd of their own. The package's service is masked, so this machine opens no port.
ensure_sshd() {
    [ ! -x /usr/sbin/sshd ] || return 0
    if [ -d /run/systemd/system ]; then as_root systemctl mask ssh.service ssh.socket; fi
    ensure_debian_packages openssh-server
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
    if ! docker version >/dev/null 2>&1; then
        echo "No Docker engine answers, so the container tests will skip."
        return
    fi
    ensure_docker_plugin compose 2.40.1
    ensure_docker_plugin buildx 0.29
    ensure_debian_packages debootstrap iproute2 iputils-ping openssh-client
    ensure_sshd
    docker image inspect sparkserve-base:local >/dev/null 2>&1 || as_root "$root/scripts/make-base-image.sh" >/dev/null
}

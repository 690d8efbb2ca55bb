# shellcheck shell=sh disable=SC2154 # gather.py sets the variables
# Prints facts about this host in sections headed `@@ name`. Changes nothing, and needs only POSIX sh.
# gather.py puts `with_docker`, `load_seconds` and `gpu_load` before it, and the folders to look at in "$@".

section() { printf '\n@@ %s\n' "$1"; }
have() { command -v "$1" >/dev/null 2>&1; }

# A wedged driver or daemon must not hang the doctor.
within() {
    if have timeout; then timeout -k 2 "$@"; else shift; "$@"; fi
}

# Runs a tool as a section whose last line is its exit status; 127 means that it is not installed.
tool() {
    section "$1"
    shift
    if have "$1"; then within 15 "$@" 2>&1; else (exit 127); fi
    printf '\nexit %s\n' "$?"
}

system() {
    section system
    echo "kernel_name=$(uname -s)"
    echo "machine=$(uname -m)"
    echo "kernel=$(uname -r)"
    echo "cores=$(getconf _NPROCESSORS_ONLN)"
    echo "home=$HOME"
    grep '^PRETTY_NAME=' /etc/os-release
    # Only these keys: the file also holds the serial number.
    grep -E '^DGX_(NAME|SWBUILD_VERSION|OTA_VERSION)=' /etc/dgx-release
    if [ -e /proc/driver/nvidia/version ]; then echo "nvidia_module=yes"; fi
    if grep -qw kho=off /proc/cmdline; then echo "kho_off=yes"; fi
    section meminfo
    cat /proc/meminfo
    section processes
    # Names only: arguments may hold keys.
    ps -A -o rss= -o pid= -o comm= | sort -rn | head -n 5
    section shared_memory
    du -k /dev/shm/psm_*
    section listeners
    awk '$4 == "0A" { print $2 }' /proc/net/tcp
    awk '$4 == "0A" { print $2 }' /proc/net/tcp6
}

gpus() {
    tool gpus nvidia-smi --format=csv,noheader,nounits \
        --query-gpu=name,driver_version,compute_cap,memory.total,memory.free
    tool gpu_processes nvidia-smi --format=csv,noheader,nounits --query-compute-apps=pid,used_memory,process_name
}

containers() {
    tool docker docker info --format '{{json .}}'
    section docker_socket
    endpoint=$(within 15 docker context inspect --format '{{.Endpoints.docker.Host}}')
    if [ -S "${endpoint#unix://}" ] && [ ! -w "${endpoint#unix://}" ]; then echo denied; fi
    tool compose docker compose version --short
    tool buildx docker buildx version
    tool containers docker ps --format '{{.Names}} {{.Ports}}'
    section toolkit
    if have nvidia-container-runtime-hook || have nvidia-container-toolkit; then echo hook; fi
    if grep -qs 'nvidia.com/gpu' /etc/cdi/* /var/run/cdi/*; then echo cdi; fi
    if grep -Eqs '^ *mode *= *"cdi"' /etc/nvidia-container-runtime/config.toml; then echo cdi_only; fi
}

folder() {
    case $1 in "~"/*) path=$HOME/${1#??} ;; *) path=$1 ;; esac
    existing=$path
    while [ ! -e "$existing" ]; do existing=$(dirname "$existing"); done
    section folder
    printf 'path=%s\n' "$path"
    df -Pk "$existing" | awk 'END { for (i = NF; i > 1; i--) if ($i ~ /^[0-9]+%$/) print "free_kib=" $(i - 1) }'
    if [ -d "$existing" ] && [ -w "$existing" ]; then echo "writable=yes"; fi
    if [ "$(id -u)" != 0 ]; then
        within 5 find "$path/" -maxdepth 4 ! -user "$(id -u)" | sed 's/^/foreign=/;1q'
    fi
}

clocks() {
    section load
    available=$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)
    if ! have nvidia-smi; then
        echo "skipped: nvidia-smi is not installed"
    elif ! have python3; then
        echo "skipped: python3 is not installed"
    elif [ "${available:-0}" -lt 4194304 ]; then
        # Beside a model that fills unified memory, one more CUDA context could freeze the host.
        echo "skipped: less than 4 GiB of memory is available"
    else
        within $((load_seconds + 30)) python3 -c "$gpu_load" "$load_seconds" 2>&1 || echo "failed: exit status $?"
    fi
}

main() {
    LC_ALL=C
    export LC_ALL
    system
    gpus
    if [ "$with_docker" = 1 ]; then containers; fi
    for each in "$@"; do folder "$each"; done
    if [ "$load_seconds" != 0 ]; then clocks; fi
    section end
}

# The script arrives on standard input, which no command may read. An absent file is a fact, not an error.
main "$@" </dev/null 2>/dev/null

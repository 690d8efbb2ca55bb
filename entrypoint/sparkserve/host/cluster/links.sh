# shellcheck shell=sh disable=SC2012 # the kernel's device names are plain
# Prints this node's network interfaces and RDMA devices. Changes nothing, and needs POSIX sh and iproute2.

printf '\n@@ interfaces\n'
ip -o link show || exit 1
printf '\n@@ addresses\n'
ip -o address show
printf '\n@@ connection\n%s\n' "${SSH_CONNECTION-}"
printf '\n@@ hostname\n%s\n' "$(uname -n)"

# libibverbs lets the same variable stand in for /sys.
sysfs=${SYSFS_PATH:-/sys}
printf '\n@@ wireless\n'
for folder in "$sysfs"/class/net/*; do
    if [ -d "$folder/wireless" ]; then echo "${folder##*/}"; fi
done

# A line for each device: its name, its interface, its state, and its RoCE v2 GIDs that hold an IPv4 address.
printf '\n@@ rdma\n'
for device in "$sysfs"/class/infiniband/*; do
    port=$device/ports/1
    [ -d "$port" ] || continue
    interface=$(cat "$port/gid_attrs/ndevs/0" 2>/dev/null || ls "$device/device/net" 2>/dev/null | head -n 1)
    printf '%s %s %s' "${device##*/}" "${interface:--}" "$(sed 's/.* //' "$port/state")"
    for gid in $(cd "$port/gids" && grep -ls '^0000:0000:0000:0000:0000:ffff:' -- *); do
        if grep -qs 'RoCE v2' "$port/gid_attrs/types/$gid"; then printf ' %s' "$(cat "$port/gids/$gid")"; fi
    done
    echo
done

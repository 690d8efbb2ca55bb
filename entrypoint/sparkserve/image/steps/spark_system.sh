# The Spark image's system packages, from a dated snapshot, and proof that kernels can be compiled.
set -eu
packages="ca-certificates g++ ibverbs-providers libibverbs1 libnuma1 librdmacm1 ninja-build python3 python3-dev
    python3-venv"

fail() {
    printf 'error: %s\n  fix: %s\n' "$1" "$2" >&2
    exit 1
}

base_fix="Set SPARK_BASE_IMAGE to a CUDA 13.2 devel image."
release=$("$CUDA_HOME/bin/nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
[ -n "$release" ] || fail "the base has no working $CUDA_HOME/bin/nvcc, and FlashInfer needs it" "$base_fix"
dpkg --compare-versions "$release" ge 13.0 || fail "the base has nvcc $release, older than torch's CUDA" "$base_fix"
[ -e "$CUDA_HOME/compat/libcuda.so.1" ] ||
    fail "the base has no $CUDA_HOME/compat/libcuda.so.1, which driver 580 needs" "$base_fix"

# NVIDIA's own repository has no snapshots, and nothing here comes from it.
mkdir /tmp/sources
for source in /etc/apt/sources.list.d/*; do
    if [ -f "$source" ] && ! grep -qi nvidia "$source"; then cp "$source" /tmp/sources; fi
done
set -- -o Dir::Etc::SourceParts=/tmp/sources -o Acquire::Retries=5 -o APT::Update::Error-Mode=any

snapshot_fix="Put APT_SNAPSHOT=none in .env to use the base's ordinary sources."
if [ "$APT_SNAPSHOT" != none ]; then
    service=$(apt-config dump --format '%v%n' Acquire::Snapshots::URI | grep -m 1 'ubuntu.*@SNAPSHOTID@') ||
        fail "this base's apt knows no snapshot service" "$snapshot_fix"
    # apt ties the service to Ubuntu's x86-64 hosts only. The same snapshot holds arm64, so tie it to ours too.
    service=$(echo "$service" | sed 's,/*@PATH@,/ubuntu,')
    # shellcheck disable=SC2016  # apt expands the field
    for host in $(apt-get "$@" indextargets --no-release-info --format '$(SITE)' | cut -d / -f 3 | sort -u); do
        set -- "$@" -o "Acquire::Snapshots::URI::Host::$host=$service"
    done
    set -- "$@" -o "APT::Snapshot=$APT_SNAPSHOT"
fi

apt-get "$@" update || fail "apt cannot read its package lists" "Check the network. $snapshot_fix"
# shellcheck disable=SC2086  # a list of words
if [ "$APT_SNAPSHOT" != none ] &&
    apt-get "$@" install -qq --print-uris --no-install-recommends $packages | grep -v "/$APT_SNAPSHOT/"; then
    fail "apt would take the packages above from outside the snapshot $APT_SNAPSHOT" "$snapshot_fix"
fi
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get "$@" install -y --no-install-recommends $packages ||
    fail "apt cannot install the system's packages" "Check the network. $snapshot_fix"
rm -rf /tmp/sources /var/lib/apt/lists/*

ninja --version >/dev/null || fail "ninja does not run, and FlashInfer needs it" "$base_fix"
echo '__global__ void nothing() {}' >/tmp/nothing.cu
"$CUDA_HOME/bin/nvcc" -arch=sm_121a -c /tmp/nothing.cu -o /dev/null ||
    fail "nvcc and g++ cannot compile for sm_121a" "$base_fix"
rm /tmp/nothing.cu

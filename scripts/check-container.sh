#!/usr/bin/env bash
# Runs the server as a container would: as process 1, under a CPU quota and a memory limit. The
# limits are stand-in files, mounted in a private namespace, so no real cgroup is touched.
# Usage: check-container.sh BINARY
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [ "$1" = --inside ]; then
    shift
    mount -t tmpfs limits /sys/fs/cgroup
    # Both versions of cgroups say: 1.5 CPUs, and 100 MB that is all in use, 20 MB of it by page cache.
    put() { mkdir -p "$(dirname "$1")" && echo "$2" > "$1"; }
    group() { sed -n "s/^[0-9]*:\([a-z]*,\)*$1\(,[a-z]*\)*://p" /proc/self/cgroup; }
    v2=/sys/fs/cgroup$(group '') cpu=/sys/fs/cgroup/cpu$(group cpu) memory=/sys/fs/cgroup/memory
    put "$v2/cgroup.controllers" "cpu memory"
    put "$v2/cpu.max" "150000 100000"
    put "$v2/memory.max" 100000000
    put "$v2/memory.current" 100000000
    put "$v2/memory.stat" "inactive_file 20000000"
    put "$cpu/cpu.cfs_quota_us" 150000
    put "$cpu/cpu.cfs_period_us" 100000
    put "$memory/memory.limit_in_bytes" 100000000
    put "$memory/memory.usage_in_bytes" 100000000
    put "$memory/memory.stat" "total_inactive_file 20000000"
    # A stranger for process 1 to reap.
    sleep 0.1 &
    exec "$@"
fi

container=(unshare --map-root-user --mount --pid --mount-proc --kill-child)
if ! "${container[@]}" true; then
    echo "The container checks need user namespaces, which this machine refuses" >&2
    exit 77  # Skipped, as .ci/run and automake read it.
fi
source "$root/scripts/server.sh"
start_server "${container[@]}" "$0" --inside "$1" --model-id "$root/integration-tests/fixtures/tiny-llama"
first=$(pgrep --parent "$server")

grep -q 'threads=1 shards=1 usable_cpus=1' "$log" || fail "the threads do not follow the CPU quota"

# This model's tokens take 384 bytes each. With no limit the cache holds 65,536 of them.
tokens=$(curl -fsS --noproxy '*' "$url/metrics" | sed -n 's/^tgi_batch_max_total_tokens //p')
((tokens * 384 > 5000000 && tokens * 384 < 20000000)) || fail "a cache of $tokens tokens does not follow the limit"

sleep 0.2
[ "$(pgrep --parent "$first" --count)" = 2 ] || fail "process 1 has left a zombie"
stop_server "$first"
echo "As process 1 it reaps and obeys SIGTERM. Under the limits it takes 1 thread and caches $tokens tokens."

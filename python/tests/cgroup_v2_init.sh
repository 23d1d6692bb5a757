#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a virtual machine that has only cgroup v2. Each finding is a line that starts with "=".
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs -o mode=1777 tmpfs /tmp
cd /tmp || exit
echo 'policy = { max_processes = 20, grace = "0.5s" }' > config.toml

cat > checks << 'END'
say() { echo "= $USER $*"; }
export WEIR_HOME=/tmp/$USER
weir up --detach --config config.toml
say "$(weir nodes --json | grep -o '"enforced":[^]]*]')"
weir run --mem 20M -- sh -c 'x=$(head -c 60000000 /dev/zero | tr "\0" x)' 2> /dev/null
say "$? $(weir job 1 --json | grep -o out_of_memory)"
say "$(weir run --cpus 0.5 --mem 64M -- sh -c 'cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat cpu.max memory.max' | xargs)"
weir run -- sh -c 'trap "" TERM; while true; do setsid sleep 1000 & done' 2>&1 | grep -q fork && say forks refused
say "left $(pgrep sleep | wc -l)"
say "then $(weir run -- sh -c 'id -un & wait')"
weir down
sleep 1
say "cgroups $(find /sys/fs/cgroup -name 'weir-*' | wc -l)"
END

USER=root sh checks

# As systemd's Delegate=yes leaves it: the user owns a cgroup, and the daemon is alone in it.
mkdir /sys/fs/cgroup/service
chown -R ana /sys/fs/cgroup/service
sed -i 's|^weir up.*|until weir nodes > /dev/null 2>\&1; do sleep 0.2; done|' checks
sh -c 'echo 0 > /sys/fs/cgroup/service/cgroup.procs; exec su ana -c "WEIR_HOME=/tmp/ana exec weir up --config config.toml"' &
su ana -c 'USER=ana sh checks'
poweroff -f

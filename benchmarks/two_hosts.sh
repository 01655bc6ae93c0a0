#!/usr/bin/env bash
# Runs a script under `torchrun --nnodes 2` on two emulated hosts of two ranks each: network namespaces that
# a veth pair joins. They live in namespaces of this script's own, so it needs no privilege and leaves nothing.
#
#     two_hosts.sh PYTHON SCRIPT [ARGUMENT...]
set -euo pipefail
PATH=$PATH:/usr/sbin

if [[ $$ != 1 ]]; then
  exec unshare --map-root-user --net --pid --mount-proc --kill-child "$BASH" "$0" "$@"
fi
python=$1
shift

mount -t tmpfs none /run # For the names that `ip netns` keeps.
ip netns add host0
ip netns add host1
ip link add wire netns host0 type veth peer name wire netns host1
for host in 0 1; do
  ip -n host$host address add 192.0.2.1$host/24 dev wire
  ip -n host$host link set wire up
  ip -n host$host link set lo up
done

export GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1
agents=()
for host in 0 1; do
  nsenter --net=/run/netns/host$host "$python" -m torch.distributed.run --nnodes 2 --node-rank $host \
    --nproc-per-node 2 --master-addr 192.0.2.10 "$@" &
  agents+=($!)
done
status=0
for agent in "${agents[@]}"; do
  wait "$agent" || status=$?
done
exit $status

#!/usr/bin/env bash
# Run uniter under DeepSpeed on this machine, with one rank for each GPU.
#
#   launch/node.sh RANKS pretrain in-domain-base [key=value ...]
#
# SIGTERM, SIGUSR1 or Ctrl-C makes the run save and exit with 75. The same command resumes it.
# hostfile.sh sets FIRST_RANK, WORLD_SIZE and MASTER_ADDR, to make this one node of several.
set -euo pipefail
source "$(dirname "$0")/supervise.sh"

[[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ ]] || die "usage: $0 RANKS COMMAND [ARGUMENT ...]"
ranks=$1
shift

# A container's own WORLD_SIZE would leave a lone node waiting for others.
[[ -v FIRST_RANK ]] || FIRST_RANK=0 WORLD_SIZE=$ranks MASTER_ADDR=127.0.0.1
export WORLD_SIZE MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$(random_port)}
export LOCAL_SIZE=$ranks LOCAL_WORLD_SIZE=$ranks

tell() {
    kill -s "$1" "${pids[$2]}"
}

catch_signals
pids=()
for ((rank = 0; rank < ranks; rank++)); do
    export RANK=$((FIRST_RANK + rank)) LOCAL_RANK=$rank
    # A terminal sends these to the ranks too, which would end them before they save.
    (trap '' INT HUP && exec "${PYTHON:-python3}" -u -m uniter "$@") &
    pids+=($!)
done
supervise "${pids[@]}"

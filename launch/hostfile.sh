#!/usr/bin/env bash
# Run uniter under DeepSpeed on several machines, over ssh.
#
#   launch/hostfile.sh HOSTFILE pretrain all-data-base [key=value ...]
#
# HOSTFILE has a line `NAME slots=RANKS` for each machine. All of them must see this checkout, the
# Python and the current folder at the same paths. Signals and exit statuses are as for node.sh.
set -euo pipefail
launch=$(cd "$(dirname "$0")" && pwd)
source "$launch/supervise.sh"

# Each machine has its own CUDA_VISIBLE_DEVICES, so that one stays here.
PASSED_ON='PATH|LD_LIBRARY_PATH|CUDA_HOME|CC|CXX|PYTHON.*'
PASSED_ON+='|(NCCL|GLOO|UCX|FI|OMP|DS|HF|FSSPEC|UNITER|TRITON)_.*|(PY)?TORCH.*'

hosts=() slots=() world_size=0
read_hostfile() {
    local line number=0 pattern='^\s*([[:alnum:]_][^[:space:]]*)\s+slots\s*=\s*([1-9][0-9]*)\s*$'
    [[ -r $1 && ! -d $1 ]] || die "Cannot read the hostfile $1."
    while IFS= read -r line || [[ -n $line ]]; do
        number=$((number + 1)) line=${line%%#*} line=${line#$'\xef\xbb\xbf'}
        [[ $line == *[![:space:]]* ]] || continue
        [[ ${line/[Ss][Ll][Oo][Tt][Ss]=/slots=} =~ $pattern ]] ||
            die "Line $number of $1 must be like: node1 slots=8"
        [[ " ${hosts[*]} " != *" ${BASH_REMATCH[1]} "* ]] ||
            die "Line $number of $1 repeats ${BASH_REMATCH[1]}. Give each machine one line."
        hosts+=("${BASH_REMATCH[1]}") slots+=("${BASH_REMATCH[2]}")
        world_size=$((world_size + BASH_REMATCH[2]))
    done <"$1"
    ((world_size)) || die "$1 names no machine. Add lines like: node1 slots=8"
}

# remote_command FIRST_RANK RANKS ARGUMENT...: one line for bash, with every word quoted.
remote_command() {
    local name settings=(FIRST_RANK="$1" WORLD_SIZE="$world_size")
    settings+=(MASTER_ADDR="${MASTER_ADDR:-${hosts[0]#*@}}" MASTER_PORT="$port")
    for name in $(compgen -e); do
        if [[ $name =~ ^($PASSED_ON)$ || " ${EXPORT:-} " == *" $name "* ]]; then
            settings+=("$name=${!name}")
        fi
    done
    printf 'cd %q || exit; export' "$PWD"
    printf ' %q' "${settings[@]}"
    printf '; exec'
    printf ' %q' "$launch/remote.sh" "${@:2}"
}

tell() {
    echo "$1" >&"${inputs[$2]}"
}

(($# >= 2)) || die "usage: $0 HOSTFILE COMMAND [ARGUMENT ...]"
read_hostfile "$1"
shift
port=${MASTER_PORT:-$(random_port)}
read -ra ssh <<<"${SSH:-ssh -T -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30}"

catch_signals
pipes=$(mktemp -d) pids=() inputs=() first_rank=0
for i in "${!hosts[@]}"; do
    # The command goes through standard input, where no login shell or `ps` gets to read it.
    # A signal to the whole process group must not cut the connections while the run saves.
    mkfifo "$pipes/$i"
    (trap '' INT TERM USR1 HUP && exec "${ssh[@]}" "${hosts[i]}" bash -s) <"$pipes/$i" &
    exec {input}>"$pipes/$i"
    pids+=($!) inputs+=("$input")
    tell "$(remote_command "$first_rank" "${slots[i]}" "$@")" "$i" 2>/dev/null || true
    first_rank=$((first_rank + slots[i]))
done
rm -r "$pipes"
supervise "${pids[@]}"

# shellcheck shell=bash
# What node.sh and hostfile.sh share: watching over the processes of a run.
#
# DeepSpeed's launcher and torchrun give a rank 30 seconds to save and then exit with 1, so a
# caller cannot tell a run that wants to go on from one that failed. This waits, and tells.

STOPPED=75      # uniter's status once a signal has made it save
LAST_WORDS=3    # seconds for the other processes to report, after one has failed

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Below the ports that Linux hands out by itself.
random_port() {
    echo $((20000 + RANDOM % 10000))
}

# Call before starting anything, so that an early signal leaves no process behind.
catch_signals() {
    order=
    trap 'order=${order:-TERM}' TERM USR1 HUP
    trap 'order=KILL' ABRT
    trap : PIPE
    trap 'order=${order:-TERM}; trap "order=KILL" INT' INT
}

# supervise PID...: wait for them all, and return the first failure, or else 75 or 0.
# The caller defines `tell TERM|KILL INDEX`, which passes a signal on to one of them.
supervise() {
    local running=("$@") result=0 deadline='' told='' status i
    while ((${#running[@]})); do
        for i in "${!running[@]}"; do
            kill -0 "${running[i]}" 2>/dev/null && continue
            wait "${running[i]}" && status=0 || status=$?
            unset 'running[i]'
            [[ -n $deadline || $status == 0 ]] && continue
            result=$status
            ((status == STOPPED)) || deadline=$((SECONDS + LAST_WORDS))
        done
        # Over NCCL, the ranks that are left would wait for the failed one, deaf to SIGTERM.
        [[ -n $deadline ]] && ((SECONDS >= deadline)) && order=KILL
        if [[ $order != "$told" ]]; then
            told=$order
            for i in "${!running[@]}"; do tell "$told" "$i" 2>/dev/null || true; done
            [[ $told == KILL ]] || echo "Stopping the ranks. A second Ctrl-C kills them." >&2 || true
        fi
        sleep 0.1 || true
    done
    return "$result"
}

#!/usr/bin/env bash
# Trains on several hosts through Open MPI 4 or 5, or MPICH. All need this project and its environment at one path.
#   launch/mpi.sh (-H a:4,b:4 | -f HOSTFILE) [-n RANKS] [-i INTERFACE] [-b] [train.py arguments]
#
#   -H, --hosts      each host with its number of GPUs
#   -f, --hostfile   lines of "a slots=4", "a:4", or a bare "a" for each rank
#   -n, --ranks      fewer ranks than the hosts have slots
#   -i, --interface  the network for MPI's and NCCL's sockets, such as eth0 or ib0
#   -b, --bind       keep each rank on the cores near its GPU; otherwise ranks are unbound
set -euo pipefail
project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/environment.sh
source "$project/launch/environment.sh"
require_distamp

listing='' ranks='' interface=''
export DISTAMP_BIND=${DISTAMP_BIND-0}
while (($#)); do
    case $1 in
        -b | --bind) DISTAMP_BIND=1; shift; continue ;;
        -H | --hosts) listing=${2-} ;;
        -f | --hostfile) listing=$(cat -- "${2-}") || fail "cannot read the hostfile '${2-}'" ;;
        -n | -np | --ranks) ranks=${2-}; require_count "$1" "$ranks" ;;
        -i | --interface) interface=${2-} ;;
        -h | --help) sed -n '2,9s/^# \?//p' "$0"; exit ;;
        --) shift; break ;;
        *) break ;;
    esac
    (($# > 1)) || fail "$1 needs a value"
    shift 2
done

# The two MPIs have different hostfiles, but read the same list of host:slots.
declare -A slots
hosts=() total=0
entry_pattern='^([[:alnum:]_][[:alnum:]_.@-]*)((:|[[:space:]]+slots=)([1-9][0-9]{0,3}))?([[:space:]]+max.slots=[0-9]+)?$'
while read -r entry; do
    [[ $entry ]] || continue
    [[ $entry =~ $entry_pattern ]] || fail "'$entry' should be a host with its slots, such as a:4 or 'a slots=4'"
    host=${BASH_REMATCH[1]} count=${BASH_REMATCH[4]:-1}
    [[ ${slots[$host]-} ]] || hosts+=("$host")
    slots[$host]=$((${slots[$host]-0} + count)) total=$((total + count))
done < <(sed $'s/^\xef\xbb\xbf//; s/\r//; s/#.*//; s/,/\\n/g' <<<"$listing")
((total)) || fail "name the hosts with -H a:4,b:4 or -f HOSTFILE; see --help"
((${ranks:=$total} <= total)) || fail "-n $ranks is more than the hosts' $total slots"
host_list=$(for host in "${hosts[@]}"; do echo "$host:${slots[$host]}"; done | paste -sd,)

# If every host is this machine, the job stays off the network.
launcher=(env)
is_local='import sys, horovod.runner.util.network as n; sys.exit(bool(n.filter_local_addresses(sys.argv[1:])))'
if python -c "$is_local" "${hosts[@]}"; then
    launcher=(python -m distamp.cluster.loopback) interface=''
fi

export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1}  # as under horovodrun, also for a program that starts MPI before distamp does
[[ -z $interface ]] || export NCCL_SOCKET_IFNAME=$interface
# All variables travel, by name so that no value shows in `ps`, but for those that describe this host or login.
own='_|(OLD)?PWD|SHLVL|HOST(NAME)?|DISPLAY|(SSH|DBUS|XDG_SESSION)_.*|XDG_RUNTIME_DIR'
[[ -z ${SLURM_JOB_ID-} ]] || own+='|SLURMD?_.*|CUDA_VISIBLE_DEVICES'  # Slurm sets these on each node
mapfile -t variables < <(compgen -e | grep -Evx "$own")

mpirun=$(command -v mpirun)  # by its full path, Open MPI finds its daemon on the other hosts
case $("$mpirun" --version) in
    *'Open MPI'*)
        options=(-H "$host_list" --bind-to none --map-by slot)
        ((EUID)) || options+=(--allow-run-as-root)
        [[ -z $interface ]] || options+=(--mca btl_tcp_if_include "$interface" --mca oob_tcp_if_include "$interface")
        for name in "${variables[@]}"; do options+=(-x "$name"); done
        ;;
    *HYDRA*)
        options=(-hosts "$host_list" -bind-to none -genvlist "$(IFS=,; echo "${variables[*]}")")
        [[ -z $interface ]] || options+=(-iface "$interface" -genv FI_TCP_IFACE "$interface")
        ;;
    *) fail "$mpirun is neither Open MPI nor MPICH" ;;
esac
exec "${launcher[@]}" "$mpirun" -np "$ranks" "${options[@]}" "$(command -v python)" "$project/train.py" "$@"

#!/usr/bin/env bash
# Two Slurm nodes with one link between them, and eight files each that stand for GPUs.
# clusters.py starts it in namespaces of its own, as node n1.
set -eu
[[ $$ == 1 ]] || exit 2  # it renames the host and covers /etc/hosts
cd "$1"
hostname n1
printf '%s\n' '127.0.0.1 localhost' '10.78.0.1 n1' '10.78.0.2 n2' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip netns add n2
ip link add eth0 type veth peer name eth0 netns n2
ip address add 10.78.0.1/24 dev eth0
ip -n n2 address add 10.78.0.2/24 dev eth0
for link in lo eth0; do
    ip link set $link up
    ip -n n2 link set $link up
done
mkdir -m 755 /run/cluster /run/cluster/{state,n1,n2}
for index in {0..7}; do mknod "/run/cluster/gpu$index" c 1 3; done
echo 'NodeName=n[1-2] Name=gpu Type=a100 File=/run/cluster/gpu[0-7]' >gres.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
# A requeued job waits for its credential to expire.
AuthInfo=socket=/run/cluster/munge,cred_expire=5
StateSaveLocation=/run/cluster/state
SlurmdSpoolDir=/run/cluster/%n
SlurmdPidFile=/run/cluster/%n.pid
TmpFS=/run/cluster/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=1000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=96 RealMemory=512000 Gres=gpu:a100:8
NodeName=n[1-2]
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=n[1-2] Default=YES State=UP GraceTime=600
PartitionName=urgent Nodes=n[1-2] State=UP PriorityTier=2
CONF
export SLURM_CONF=$PWD/slurm.conf
mungekey --create --keyfile /run/cluster/key
munged --key-file /run/cluster/key --socket /run/cluster/munge --pid-file /run/cluster/munge.pid \
    --seed-file /run/cluster/seed --log-file /run/cluster/munge.log
slurmctld -D -c &
slurmd -D &
nsenter --net=/run/netns/n2 unshare --uts sh -c 'hostname n2; exec slurmd -D' &
until [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; do sleep 0.2; done
touch ready
wait

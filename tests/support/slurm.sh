#!/usr/bin/env bash
# Two Slurm nodes, each with four files that stand for GPUs. clusters.py starts it in namespaces of its own.
set -eu
[[ $$ == 1 ]] || exit 2  # it renames the host and covers /etc/hosts
cd "$1"
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo wants one address besides 127.0.0.1
echo '127.0.0.1 localhost head n1 n2' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -m 755 /run/cluster /run/cluster/{state,n1,n2}
for index in 0 1 2 3; do mknod "/run/cluster/gpu$index" c 1 3; done
echo 'NodeName=n[1-2] Name=gpu File=/run/cluster/gpu[0-3]' >gres.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=head(127.0.0.1)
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
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=32 RealMemory=256000 Gres=gpu:4
NodeName=n1 NodeHostname=head NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=head NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=n[1-2] Default=YES State=UP
CONF
export SLURM_CONF=$PWD/slurm.conf
mungekey --create --keyfile /run/cluster/key
munged --key-file /run/cluster/key --socket /run/cluster/munge --pid-file /run/cluster/munge.pid \
    --seed-file /run/cluster/seed --log-file /run/cluster/munge.log
slurmctld -D -c &
for node in n1 n2; do slurmd -D -N $node & done
until [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; do sleep 0.2; done
touch ready
wait

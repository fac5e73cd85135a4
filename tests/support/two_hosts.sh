#!/usr/bin/env bash
# Hosts a and b, with sshd and one link between them. clusters.py starts it in namespaces of its own, as host a.
set -eu
[[ $$ == 1 ]] || exit 2  # it renames the host and covers /etc/hosts
cd "$1"
hostname a
printf '%s\n' '127.0.0.1 localhost' '10.77.0.1 a' '10.77.0.2 b' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
mkdir /run/sshd
ip netns add b
ip link add eth0 type veth peer name eth0 netns b
ip address add 10.77.0.1/24 dev eth0
ip -n b address add 10.77.0.2/24 dev eth0
for link in lo eth0; do
    ip link set $link up
    ip -n b link set $link up
done

ssh-keygen -q -t ed25519 -N '' -f key
echo "a,b $(<key.pub)" >known_hosts
printf '%s\n' "IdentityFile $PWD/key" "UserKnownHostsFile $PWD/known_hosts" 'BatchMode yes' >ssh_config
mount --bind ssh_config /etc/ssh/ssh_config
# An empty home, so that host b has only what a launcher brings it.
sshd=(/usr/sbin/sshd -D -e -f /dev/null -h "$PWD/key" -o "AuthorizedKeysFile $PWD/key.pub" -o 'StrictModes no'
    -o 'PidFile none' -o "SetEnv HOME=$PWD")
"${sshd[@]}" &
ip netns exec b unshare --uts bash -c 'hostname b; exec "$@"' - "${sshd[@]}" &
until ssh b true; do sleep 0.2; done
touch ready
wait

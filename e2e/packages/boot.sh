# Becomes the systemd of a machine whose root is this one's under a layer in memory.
# It starts as process 1, in its own mount namespace.
#
#   sh boot.sh FOLDER HOST_NAME CHECKOUT
set -eu
[ $$ = 1 ] || { echo "this would empty the real machine: let the tests run it" >&2; exit 1; }
layer=$1 name=$2 checkout=$3
root=$layer/root

mount -t tmpfs -o mode=755 tmpfs "$layer"
mkdir "$layer/changes" "$layer/work" "$root"
mount -t overlay -o "lowerdir=/,upperdir=$layer/changes,workdir=$layer/work" overlay "$root"
mount -t proc proc "$root/proc"

# Of the kernel's settings, only the network's are this machine's own.
mount --bind "$root/proc/sys" "$root/proc/sys"
mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
mount -o remount,bind,ro "$root/proc/sys"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
for dir in dev run tmp; do
	mount -t tmpfs -o mode=755 tmpfs "$root/$dir"
done
mkdir "$root/dev/net" "$root/run/changes"
cp -a /dev/null /dev/zero /dev/random /dev/urandom "$root/dev/"
cp -a /dev/net/tun "$root/dev/net/"
mount --bind "$layer/changes" "$root/run/changes"
if [ -d "$root$checkout" ]; then mount -t tmpfs tmpfs "$root$checkout"; fi

cd "$root"
mkdir run/old
pivot_root . run/old
umount --lazy /run/old

rm -f /etc/hostname
echo "$name" >/etc/hostname

# Nothing of the real machine's may start, and no twill or Kubernetes of its own may show.
for dir in /etc/systemd /lib/systemd/system-generators /usr/local/lib/systemd /var/lib/twill /etc/twill /etc/cni /opt/cni; do
	rm -rf "$dir"
done
rm -rf /lib/systemd/system/* /usr/lib/systemd/system/* /etc/dpkg/dpkg.cfg.d/* /usr/local/bin/twill*
mkdir -p /etc/systemd/system/service.d /etc/systemd/system/multi-user.target.wants
for target in sysinit basic multi-user network-online shutdown; do
	echo '[Unit]' >/etc/systemd/system/$target.target
done
printf '[Service]\nStandardOutput=append:/run/units.log\nStandardError=inherit\n' >/etc/systemd/system/service.d/log.conf
exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time,-sys_rawio env -i container=lab /lib/systemd/systemd --system --unit=basic.target --log-target=null

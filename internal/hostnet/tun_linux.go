package hostnet

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/model"
)

const tunDevice = "/dev/net/tun"

// hasAgent reports whether a running process serves the tunnel link.
func hasAgent(link netlink.Link) bool {
	if link.Type() == wireGuardKind {
		return steeringHasOwner()
	}
	return link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0
}

// CheckTUN reports why the userspace engine cannot run here.
func CheckTUN() error {
	fd, err := unix.Open(tunDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("cannot open %s (%w): run 'modprobe tun', or pass the device into the container", tunDevice, err)
	}
	return unix.Close(fd)
}

// OpenTunnel attaches to the tunnel link, making it if need be, and returns its
// descriptor. The link outlives the process, so that the mesh addresses and
// routes stay across a restart, while what is sent into it is dropped.
func OpenTunnel() (int, error) {
	if err := RetireWireGuard(); err != nil {
		return 0, err
	}
	fd, err := unix.Open(tunDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", tunDevice, err)
	}
	request, err := unix.NewIfreq(model.TunnelLink)
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err == nil {
		err = unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
	}
	if err == nil {
		return fd, nil
	}
	_ = unix.Close(fd)
	if errors.Is(err, unix.EBUSY) {
		return 0, errTunnelBusy
	}
	return 0, fmt.Errorf("cannot make the link %s (%w): if a link of that name exists, delete it", model.TunnelLink, err)
}

// retire removes the link that the other engine left.
func retire(link netlink.Link) error {
	if hasAgent(link) {
		return errTunnelBusy
	}
	if err := netlink.LinkDel(link); err != nil {
		return fmt.Errorf("remove the other engine's link %s: %w", model.TunnelLink, err)
	}
	return nil
}

var errTunnelBusy = errors.New("another twill has the link " + model.TunnelLink + ": stop it first, as a host runs one agent (a server includes its own)")

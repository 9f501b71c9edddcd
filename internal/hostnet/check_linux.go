package hostnet

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/model"
)

// CheckPrivilege reports whether this process may program the host.
func CheckPrivilege() error {
	var caps [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]); err != nil {
		return fmt.Errorf("read this process's capabilities: %w", err)
	}
	if caps[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		return errors.New("twill lacks the privilege to set up the network (CAP_NET_ADMIN): run it as root")
	}
	return nil
}

// Check reports what else would keep an agent from programming this host. It changes nothing.
func Check() error {
	if _, err := new(nftables.Conn).ListTablesOfFamily(nftables.TableFamilyINet); err != nil {
		return fmt.Errorf("cannot use nftables (%w): run 'modprobe nf_tables'", err)
	}
	if link, err := netlink.LinkByName(model.TunnelLink); err == nil && hasAgent(link) {
		return errTunnelBusy
	}
	if err := unix.Access(sysctlRoot+ipv4Forwarding, unix.W_OK); err != nil {
		return fmt.Errorf("cannot write to %s (%w): run twill as root, and in a container as privileged", sysctlRoot, err)
	}
	return nil
}

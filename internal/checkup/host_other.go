//go:build !linux

package checkup

import (
	"context"
	"net/netip"

	"github.com/twillnet/twill/internal/diagnose"
)

func lookDeeper(context.Context, *diagnose.Host) []diagnose.Gap {
	return []diagnose.Gap{{Check: "the firewall, and other machines with the same address", Why: "twill looks at them only on Linux"}}
}

// Obstacles is what would keep an agent from starting. Windows tells only the agent.
func Obstacles(uint16) []diagnose.Problem { return nil }

// AnnouncedMTU is zero, as Windows does not tell.
func AnnouncedMTU(_, _ netip.Addr) int { return 0 }

// DescribeNetwork lists the host's links, for people.
func DescribeNetwork() string { return describeLinks() }

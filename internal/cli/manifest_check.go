package cli

import (
	"fmt"
	"net/netip"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
)

// checkPassedFlags finds the mistakes that no single value shows, and that would otherwise be
// seen only in the logs of pods that fail to start.
func checkPassedFlags(flags *pflag.FlagSet) error {
	if err := checkPorts(flags, true); err != nil {
		return err
	}
	port, _ := parsePort(flags.Lookup("port").Value.String())
	if err := checkAPIFlags(listed(flags, "apiserver", parseAPIServer), listed(flags, "balance-port", parseBalancedPort), port); err != nil {
		return err
	}
	if err := checkPassedRanges(listed(flags, "cluster-cidr", parseRange), listed(flags, "service-cidr", parseRange)); err != nil {
		return err
	}
	if _, err := install.ParseChain(listed(flags, "cni-chain", parseText)); err != nil {
		return err
	}
	return model.Labels(labelMap(listed(flags, "node-label", parseLabel))).Check()
}

// checkPassedRanges assumes no defaults, as servers find the ranges that are not given.
func checkPassedRanges(pods, services []netip.Prefix) error {
	if _, err := ipam.NewRange(ipam.DefaultRangeName, pods); err != nil && len(pods) > 0 {
		return fmt.Errorf("--cluster-cidr: %w", err)
	}
	if err := ipam.CheckFamilies(services); err != nil && len(services) > 0 {
		return fmt.Errorf("--service-cidr: %w", err)
	}
	var reserved []ipam.Reserved
	for _, prefix := range services {
		reserved = append(reserved, ipam.Reserved{Prefix: prefix, What: "the Service range"})
	}
	if err := ipam.CheckOverlap(pods, reserved); err != nil {
		return fmt.Errorf("%w: give --cluster-cidr and --service-cidr ranges that lie apart", err)
	}
	return nil
}

// listed returns the values of a list flag, which has accepted them already.
func listed[T any](flags *pflag.FlagSet, name string, parse func(string) (T, error)) (values []T) {
	for _, text := range flags.Lookup(name).Value.(pflag.SliceValue).GetSlice() {
		value, _ := parse(text)
		values = append(values, value)
	}
	return values
}

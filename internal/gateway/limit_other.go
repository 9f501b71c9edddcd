//go:build !linux

package gateway

// connectionLimit has no limit on descriptors to keep to.
func connectionLimit(asked int) int { return asked }

// Package packages tests what "make dist" builds. The real dpkg and rpm install it on machines made
// of namespaces, where the real systemd runs it. "make build-packages" builds what it needs.
package packages

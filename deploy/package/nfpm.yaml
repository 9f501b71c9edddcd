# build/dist appends the version, the time and the files.
name: twill
version_schema: none
release: "1"
section: net
priority: optional
maintainer: The twill authors
license: Apache-2.0
description: |-
  Pod network for Kubernetes clusters whose nodes are anywhere
  twill joins nodes in several clouds, behind NAT and on networks that block
  UDP, over WireGuard, and enforces NetworkPolicy.
disable_globbing: true
rpm:
  buildhost: localhost
scripts:
  postinstall: after-install
  preremove: before-remove
  postremove: after-remove

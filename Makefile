# The programs that scripts/install fetches live outside the checkout, so that clones share them.
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/twill/bin
export PATH := $(TOOLS):$(PATH):/usr/sbin:/sbin
export CGO_ENABLED := 0
export LAB_BIN := $(CURDIR)/bin
export LAB_KERNEL := $(dir $(TOOLS))linux
export LAB_WINE := $(dir $(TOOLS))wine
export LAB_E2E := $(LAB_BIN)/e2e.test

MAKEFLAGS += --no-print-directory
AS_ROOT := $(CURDIR)/scripts/as-root
PARALLEL ?= 6
FUZZTIME ?= 10s
SOAKTIME ?= 10m
SEED ?= 1
# "lint" has vetted the tests.
LAB_TEST = go test -vet=off -exec $(AS_ROOT) -count=1 -p 1 -parallel $(PARALLEL) -timeout 18m
# The simulator has one goroutine, and would only be slow.
UNITS = $$(go list ./build/... ./cmd/... ./internal/... | grep -v /traverse$$)
# Compiling Kubernetes and etcd once more, for the race detector, would take "test" minutes. These units need one of them,
# but for internal and internal/balance, which have one goroutine and would only be slow.
HEAVY := /(cmd/twill|internal|internal/(balance|cli|explain|gateway|lb|registry|server|store/etcd|kube/.*))$$
LIGHT_UNITS = $$(printf '%s\n' $(UNITS) | grep -Ev '$(HEAVY)')
HEAVY_UNITS = $$(printf '%s\n' $(UNITS) | grep -E '$(HEAVY)')
RACE_TEST = CGO_ENABLED=1 go test -race -vet=off -exec 'env CGO_ENABLED=0' -p 4 -timeout 10m
FOR_WINDOWS := GOOS=windows GOARCH=amd64
WINDOWS_TESTS := datadir hns localsock splice statefile udp
# The folders with files that Linux does not build. What only Linux calls there would count as unused.
WINDOWS_CODE = $$(find ./cmd ./internal -name '*_windows*.go' -printf '%h\n' | sort -u)
# beside runs two commands at once, waits for both, and fails if either does.
beside = $(1) & first=$$!; $(2); second=$$?; wait $$first && exit $$second

.PHONY: build build-e2e build-windows build-packages lint quick test test-waiting test-computing test-race test-kernel test-dist soak demo bench image dist fuzz
.NOTPARALLEL:

# twill and twill-cni, in bin/.
build:
	go build -o bin/ ./cmd/...

# The end-to-end tests as one static program, for e2e/kernel to run.
build-e2e:
	go test -c -vet=off -o $(LAB_E2E) ./e2e

# twill.exe and twill-cni.exe, and the tests that e2e/wine runs.
build-windows:
	$(FOR_WINDOWS) go build -o bin/ ./cmd/...
	$(FOR_WINDOWS) go test -c -vet=off -o bin/ $(addprefix ./internal/,$(WINDOWS_TESTS))

# What e2e/packages installs: "make dist" here, and in a fresh clone with another path, umask and time zone.
# A tree without git has no commit to take the time from.
build-packages: ONLY = linux/$(subst armv7l,armv7,$(subst aarch64,arm64,$(subst x86_64,amd64,$(shell uname -m))))
build-packages: export SOURCE_DATE_EPOCH ?= $(shell git rev-parse HEAD >/dev/null 2>&1 || echo 1767225600)
build-packages:
	$(MAKE) dist ONLY='$(ONLY)' DIST=$(LAB_BIN)/dist
	clone=$$(mktemp -d) && trap 'rm -rf "$$clone"' EXIT && umask 077 && scripts/clone "$$clone" && \
		TZ=Asia/Tokyo $(MAKE) -C "$$clone" dist ONLY='$(ONLY)' DIST=$(LAB_BIN)/dist-of-clone

lint: build-windows
	scripts/install lint
	go build ./...
	go vet ./...
	$(TOOLS)/golangci-lint run ./...
	$(FOR_WINDOWS) $(TOOLS)/golangci-lint run --disable unused $(WINDOWS_CODE)

# Unit tests alone. Needs no root and installs nothing.
quick:
	go test -short ./...

# Everything. What mostly waits runs beside what mostly computes: the installer beside the build, and
# the lab beside the checks. Wine's tests need what those build, and the emulated kernel needs the whole machine.
# Debug information is a fifth of the time that compiling takes. To share the cache, the compiler's flags are
# those of "dist", and the programs that unit tests build are made without cgo.
test test-dist: export GOFLAGS += -trimpath -gcflags=all=-dwarf=false -ldflags=-w
test:
	$(call beside,scripts/install race lab interop kube kernel lint wine browser packages,$(MAKE) build build-e2e build-packages)
	$(call beside,$(MAKE) test-waiting,nice -n 19 $(MAKE) test-computing)
	$(call beside,$(RACE_TEST) $(LIGHT_UNITS),go test -vet=off -p 4 -timeout 10m $(HEAVY_UNITS))
	$(LAB_TEST) ./e2e/wine ./e2e/kernel

test-waiting:
	$(LAB_TEST) -parallel 2 ./e2e/cluster
	$(LAB_TEST) $$(go list ./lab/... ./e2e/... | grep -Ev '/e2e/(cluster|kernel|wine)$$')

# The last line compiles for the race detector, and links nothing.
test-computing: lint
	go test -vet=off -timeout 20m ./internal/traverse
	CGO_ENABLED=1 go list -race -export -test $(LIGHT_UNITS) >/dev/null

# All unit tests with the race detector, which "test" has only for those that need neither Kubernetes nor etcd.
test-race:
	scripts/install race lab kube interop browser
	$(RACE_TEST) $(UNITS)

# The tests that use the kernel's WireGuard, of which "test" emulates only a quarter. ONLY is a pattern for the tests' names.
test-kernel: build build-e2e
	scripts/install lab kernel
	go test -exec $(AS_ROOT) -count=1 -v -timeout 18m ./e2e/kernel -all -only '$(ONLY)'

# Mixes this build with that of the revision FROM, by default the latest earlier tag: an upgrade, and a roll-back.
.PHONY: test-upgrade
test-upgrade: build
	scripts/build-revision $(LAB_BIN)/previous '$(FROM)'
	scripts/install lab kube
	$(LAB_TEST) -parallel 2 -v ./e2e ./e2e/cluster -run '^TestTwoBuilds' -previous $(LAB_BIN)/previous

# Every target of "dist", twice. The programs for ARM run under QEMU.
test-dist:
	scripts/install lab lint packages arm
	cd build/nfpm && go vet . && $(TOOLS)/golangci-lint run
	$(MAKE) build-packages ONLY=
	$(LAB_TEST) ./e2e/packages -all

# The soak that "test" runs briefly, for SOAKTIME more.
soak: build
	scripts/install lab
	go test -exec $(AS_ROOT) -count=1 -v -timeout 0 ./e2e -run '^TestSoak$$' -soak-time $(SOAKTIME) -soak-seed $(SEED)

demo: build
	scripts/install lab
	go run -exec $(AS_ROOT) ./lab/demo

bench: build
	scripts/install lab kube bench
	go run -exec $(AS_ROOT) ./bench $(ARGS)

# dist/twill-image.tar, for this machine or for ARCH, and dist/twill-image-windows.tar unless WINDOWS=no.
# PUSH=registry.example/twill:tag pushes amd64, arm64 and Windows instead. VERSION overrides what git describes.
image:
	go run ./build/image -arch '$(ARCH)' -push '$(PUSH)' -version '$(VERSION)' -windows '$(WINDOWS)'

# Archives, debs, rpms and SHA256SUMS, in dist/ or DIST. ONLY lists targets, such as linux/amd64. VERSION is as above.
dist:
	go run ./build/dist -only '$(ONLY)' -version '$(VERSION)' -out '$(DIST)'

fuzz:
	scripts/fuzz $(FUZZTIME)

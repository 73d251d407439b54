MODULES := $(sort $(patsubst %/go.mod,%,$(shell find . -name go.mod -not -path '*/.*' -not -path '*/testdata/*')))

# These simulate hours of traffic, and the race detector makes that five times slower. So `make test` uses
# it on a sample of them, and `make soak` on all.
SIMULATIONS := ./benchmarks ./internal/scenario
# The same goes for the longer tests of internal/storetest.
LONG_STORE_TESTS := ^Test(AFleet|Twelve|ALearned|APace|AJob|AnOverall|Upgrade)
# flags builds a module as its tests do, so that vet and the linter reuse what those compiled.
flags = GOFLAGS="$$GOFLAGS $(if $(filter $(SIMULATIONS),$(1)),,-race)"

# each runs a command in every module, and fails at the end if it failed in any.
each = @status=0; $(foreach module,$(MODULES),echo "== $(module): $(1)"; (cd $(module) && $(call flags,$(module)) $(1)) || status=1;) exit $$status

LINT_VERSION := 2.15.0
LINT_DIR := $(CURDIR)/.bin/$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
APIDIFF_DIR := $(CURDIR)/.bin/$(APIDIFF_VERSION)
export PATH := $(LINT_DIR):$(APIDIFF_DIR):$(PATH):$(CURDIR)/.bin/valkey/bin

# The latest release. The hash is whole, since a shallow clone has to fetch it.
RELEASED := cee94217628d0d20f7ebb5b07636309986e745b5

MODULE_TESTS := $(MODULES:%=test/%)

.PHONY: $(MODULE_TESTS) test/scenario test/store test bench soak lint vet tidy api servers linter apidiff

# The tests of every module, with the race detector and real servers.
test bench soak: export SLUICE_REQUIRE_SERVERS := 1
# Each module is a target, so that make -j can test one while it compiles another.
test: $(MODULE_TESTS) test/store test/scenario
$(MODULE_TESTS): servers
	cd $(@:test/%=%) && $(call flags,$(@:test/%=%)) go test $$(go list ./... | grep -v -e /internal/scenario -e /internal/storetest)
test/store: servers
	go test ./internal/storetest -run '$(LONG_STORE_TESTS)'
	go test -race ./internal/storetest -skip '$(LONG_STORE_TESTS)'
test/scenario:
	go test ./internal/scenario
	go test -race ./internal/scenario -run TestMadeUpProvidersCost -seeds 4

# Sluice beside its peers. ONLY='hangup|ban' picks scenarios by name, and ALONE=1 leaves out the peers in virtual time.
bench: servers
	@cd benchmarks && go test -run '^TestReport$$' -timeout 0 -scenarios "$${ONLY:-.}" $(if $(ALONE),-alone)

# Thousands of random runs, ten minutes of faults over real connections, and thousands of made-up providers.
soak: servers
	go test ./queue -run TestEveryCallEnds -timeout 20m -stress.seeds 2000
	go test -race ./internal/scenario -timeout 20m -all
	cd benchmarks && go test -race -timeout 20m .
	go test -race ./internal/storetest -timeout 20m
	go test ./internal/storetest -timeout 20m -all
	go test ./queue -run TestModel -timeout 20m -model.seeds 1500
	go test ./throttle/redisstore -run Conforms -timeout 20m -seeds 1500
	go test ./internal/soak -v -run TestSoak -timeout 20m -soak 10m
	go test ./internal/scenario -run TestMadeUpProvidersCost -timeout 20m -seeds 5000

lint: linter
	$(call each,golangci-lint run ./...)

vet:
	$(call each,go vet ./...)

# Fails, showing the difference, if go mod tidy would change a module.
tidy:
	$(call each,go mod tidy -diff)

# Fails, listing the changes, if the public packages would break a program written for the latest release.
api: apidiff
	@.ci/check-api $(RELEASED)

servers:
	@.ci/install-servers

# The linter runs once, so it is built without the debug data that slows its build.
linter:
	@golangci-lint version --short 2>/dev/null | grep -qx '$(LINT_VERSION)' || { \
		echo "Installing golangci-lint $(LINT_VERSION) into .bin"; \
		GOFLAGS= CGO_ENABLED=0 GOBIN='$(LINT_DIR)' go install -gcflags=all=-dwarf=false -ldflags='-s -w' \
			github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION); }

apidiff:
	@test -x '$(APIDIFF_DIR)/apidiff' || { \
		echo "Installing apidiff $(APIDIFF_VERSION) into .bin"; \
		GOFLAGS= CGO_ENABLED=0 GOBIN='$(APIDIFF_DIR)' go install -gcflags=all=-dwarf=false -ldflags='-s -w' \
			golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION); }

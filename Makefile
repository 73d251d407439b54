MODULES := $(sort $(patsubst %/go.mod,%,$(shell find . -name go.mod -not -path '*/.*' -not -path '*/testdata/*')))

# each runs a command in every module, and fails at the end if it failed in any.
each = @status=0; for module in $(MODULES); do echo "== $$module: $(1)"; (cd $$module && $(1)) || status=1; done; exit $$status

LINT_VERSION := 2.15.0
LINT_DIR := $(CURDIR)/.bin/$(LINT_VERSION)
export PATH := $(LINT_DIR):$(PATH)

.PHONY: test bench soak lint vet tidy servers linter

# The tests of every module, with the race detector and real servers.
test bench soak: export SLUICE_REQUIRE_SERVERS := 1
test: servers
	$(call each,go test -race ./...)

# Sluice beside its peers. ONLY='hangup|ban' picks scenarios by name.
bench: servers
	@cd benchmarks && go test -run '^TestReport$$' -timeout 0 -scenarios "$${ONLY:-.}"

# Ten minutes of faults over real connections.
soak: servers
	go test ./internal/soak -v -run TestSoak -timeout 20m -soak 10m

lint: linter
	$(call each,golangci-lint run ./...)

vet:
	$(call each,go vet ./...)

# Fails, showing the difference, if go mod tidy would change a module.
tidy:
	$(call each,go mod tidy -diff)

servers:
	@.ci/install-servers

# The linter runs once, so it is built without the debug data that slows its build.
linter:
	@golangci-lint version --short 2>/dev/null | grep -qx '$(LINT_VERSION)' || { \
		echo "Installing golangci-lint $(LINT_VERSION) into .bin"; \
		GOFLAGS= CGO_ENABLED=0 GOBIN='$(LINT_DIR)' go install -gcflags=all=-dwarf=false -ldflags='-s -w' \
			github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION); }

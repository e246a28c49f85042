export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: build tools demo test bench compare soak lint api-check dist install-check

build:
	go build -o bin/ ./cmd/consulhook

tools:
	@scripts/install-tools.sh consul nomad

demo: tools build
	bin/consulhook smoke examples/shop.nomad.hcl

# The tests mostly wait for real servers, so more run at once than there are cores.
test: tools build
	@scripts/install-tools.sh tofu promtool
	cd examples/prometheus && promtool check rules alerts.yml && promtool test rules alerts_test.yml
	go test -race -parallel 6 -timeout 20m ./...
	scripts/smoke-examples.sh bin/consulhook

# One at a time, on a quiet machine. Each fails if it misses its target.
bench: tools
	go test -run '^$$' -bench . -benchtime 1x -v -timeout 30m ./hooks
	go test -p 1 -run '^$$' -bench Reap -benchtime 1x -timeout 30m ./internal/reap ./cmd/consulhook
	go test -run '^$$' -bench DoctorAll -benchtime 1x -v -timeout 30m ./cmd/consulhook
	go test -run '^$$' -bench Planning -benchtime 1x -timeout 30m ./cmd/consulhook
	go test -run '^$$' -bench ExecMemory -benchtime 200x ./cmd/consulhook
	go test -run '^$$' -bench Proxy -benchtime 1x -timeout 30m ./cmd/consulhook

# Runs each fault on stock Nomad alone and behind the proxy, and prints both outcomes.
compare: tools
	go test -run '^$$' -bench Compare -benchtime 1x -timeout 30m ./cmd/consulhook

# Runs jobs under random restarts, token deletions and certificate renewals, then compares Consul with the live allocations.
SOAK_FOR ?= 10m
SOAK_SEED ?= 1
soak: tools
	go test -run '^$$' -bench Soak -benchtime 1x -timeout 0 ./cmd/consulhook -soak.for $(SOAK_FOR) -soak.seed $(SOAK_SEED)

# The linter's cache holds absolute paths. Shared with another checkout, or moved, it gives false findings.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache/$(shell pwd -P | cksum | cut -d' ' -f1)
lint:
	@scripts/install-tools.sh golangci-lint
	go build ./...
	go vet ./...
	.tools/bin/golangci-lint run ./...

api-check:
	scripts/check-api.sh

# Only tracked files are shipped: trying an example can leave secrets beside it.
dist: export VERSION ?= $(shell scripts/version.sh)
dist: export MAINTAINER ?= consulhook
dist:
	@echo "$$VERSION" | grep -qE '^v?[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?$$' || { echo "VERSION must be such as v1.2.3, since packages are sorted by it" >&2; exit 2; }
	@scripts/install-tools.sh goreleaser go-licenses
	rm -rf .tools/manual
	umask 022 && git ls-files -z README.md CHANGELOG.md docs examples | git checkout-index -z --stdin --prefix=.tools/manual/
	.tools/bin/goreleaser release --snapshot --clean --timeout 1h

install-check: tools dist
	@scripts/install-tools.sh rpm
	scripts/check-install.sh

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: build tools demo test lint

build:
	go build -o bin/ ./cmd/consulhook

tools:
	@scripts/install-tools.sh consul nomad

demo: tools build
	bin/consulhook smoke examples/shop.nomad.hcl

# The tests mostly wait for real servers, so more run at once than there are cores.
test: tools build
	@scripts/install-tools.sh tofu
	go test -race -parallel 6 -timeout 20m ./...
	scripts/smoke-examples.sh bin/consulhook

lint:
	@scripts/install-tools.sh golangci-lint
	go build ./...
	go vet ./...
	.tools/bin/golangci-lint run ./...

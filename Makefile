# Every target needs only Go and make, unless its comment says otherwise.
ALL := github.com/perigeemq/perigee/...
COMMANDS := ./tools/cmd/perigee ./nameserver/cmd/perigee-nameserver ./broker/cmd/perigee-broker

.PHONY: build demo test race lint generate tidy fuzz chaos bench

build: ## Build the commands into bin/
	go build -o bin/ $(COMMANDS)

demo: ## Start a cluster, send and consume, and exit
	@go run ./tools/cmd/perigee demo

test: ## Run every test, with a few rounds of each fault test
	go test -tags faults -timeout 15m $(ALL)

race: ## The same under the race detector (needs a C compiler)
	go test -tags faults -race -timeout 40m $(ALL)

lint: ## gofmt, go vet and golangci-lint
	go build $(ALL)
	go vet $(ALL)
	scripts/lint.sh

generate: ## Make the Kitex code again from the IDL (needs perl)
	scripts/generate.sh

tidy: ## go mod tidy, for every module
	scripts/tidy.sh

fuzz: ## Run every fuzz target for FUZZTIME (default 10s)
	scripts/fuzz.sh

bench: ## Measure Perigee beside its peers; see docs/performance.md for ARGS
	go run ./tools/lab/cmd/bench $(ARGS)

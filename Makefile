# Every target needs only Go and make, unless its comment says otherwise.
ALL := github.com/perigeemq/perigee/...
COMMANDS := ./tools/cmd/perigee ./nameserver/cmd/perigee-nameserver ./broker/cmd/perigee-broker ./admin-console/cmd/perigee-console

.PHONY: build demo test race lint generate tidy fuzz chaos bench

build: ## Build the commands into bin/
	go build -o bin/ $(COMMANDS)

demo: ## Start a cluster, send and consume, and exit
	@go run ./tools/cmd/perigee demo

test: ## Run every test, with a few rounds of each fault test
	go test -tags faults -timeout 15m $(ALL)
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null || \
		echo "The console's browser tests were skipped: there is no chromium on PATH."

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

chaos: ## The long fault runs (Linux; about 10 minutes on two cores)
	go test -tags faults -count=1 -timeout 30m -run TestLoneBrokerSurvivesKills ./tools/lab -v -kills 100
	cd tools/lab && go run ./cmd/chaos run
	cd tools/lab && go run ./cmd/chaos run -reshape -seeds 4 -faults 5 -parallel 2

bench: ## Measure Perigee beside its peers; see docs/performance.md for ARGS
	go run ./tools/lab/cmd/bench $(ARGS)

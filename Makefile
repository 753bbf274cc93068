# Every target needs only Go and make, unless its comment says otherwise.
ALL := github.com/perigeemq/perigee/...
COMMANDS := ./tools/cmd/perigee ./nameserver/cmd/perigee-nameserver ./broker/cmd/perigee-broker ./admin-console/cmd/perigee-console

# Every target compiles alike, so that what is tested is what is shipped, and a dependency is compiled once.
export CGO_ENABLED := 0
export GOFLAGS := $(filter-out -trimpath,$(shell go env GOFLAGS)) -trimpath

VERSION := $(shell scripts/version.sh)
STAMP := -X github.com/perigeemq/perigee/internal/server/daemon.version=$(VERSION)
# This test must offer ten times what a broker can store, so it gets the machine to itself.
OVERLOAD := 'TestABrokerOutlastsOverload|TestCompressedBodiesStayWithinTheRocketMQBound'
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

.PHONY: build install dist cross demo test race check-install lint generate tidy fuzz simulate chaos bench

build: ## Build the commands into bin/
	go build -ldflags '$(STAMP)' -o bin/ $(COMMANDS)

ifeq ($(PREFIX)$(DESTDIR),)
install: ## Install the commands where `go install` does; with PREFIX or DESTDIR, there, and with shell completions
	go install -ldflags '$(STAMP)' $(COMMANDS)
	@echo "Installed $(VERSION) in $(or $(shell go env GOBIN),$(shell go env GOPATH | cut -d: -f1)/bin)"
else
# Not every shell expands the tilde of PREFIX=~/.local.
ROOT := $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(or $(PREFIX),/usr/local))
install: build
	install -d "$(ROOT)/bin"
	install -m 755 $(addprefix bin/,$(notdir $(COMMANDS))) "$(ROOT)/bin"
	scripts/completions.sh bin/perigee "$(ROOT)"
endif

dist: ## Write an archive for each of PLATFORMS, and their checksums, into dist/
	VERSION='$(VERSION)' STAMP='$(STAMP)' COMMANDS='$(COMMANDS)' scripts/dist.sh $(PLATFORMS)

# The result is thrown away, so it is not optimised.
cross: ## Check that the commands compile for macOS, and the SDK for Windows
	GOOS=darwin GOARCH=arm64 go build -gcflags='all=-N -l -dwarf=false' $(COMMANDS)
	GOOS=windows GOARCH=amd64 go build -gcflags='all=-N -l -dwarf=false' ./sdk-go/...

demo: ## Start a cluster, send and consume, and exit
	@go run ./tools/cmd/perigee demo

# Many tests mostly wait, so one more package runs at a time than there are cores.
# No result is cached, since Go does not see that the programs which a test builds have changed.
test: ## Run every test, with a few rounds of each fault test
	go test -tags faults -count=1 -p $$(($$(getconf _NPROCESSORS_ONLN) + 1)) -timeout 15m -skip $(OVERLOAD) $(ALL)
	go test -tags faults -count=1 -run $(OVERLOAD) ./tools/lab/tests/overload
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null || \
		echo "The console's browser tests were skipped: there is no chromium on PATH."
	@{ command -v java && command -v javac && command -v mvn; } >/dev/null || \
		echo "The tests with RocketMQ's Java client were skipped: they need java, javac and mvn on PATH."
	@{ command -v python3 && command -v pip3 && command -v node && command -v npm; } >/dev/null || \
		echo "Some tests with outside clients were skipped: they need python3, pip3, node and npm on PATH."
	@command -v weed >/dev/null || \
		echo "The tests with an S3 server were skipped: they need SeaweedFS's weed on PATH."

# RocketMQ's Go client has races of its own, also in its use of gods, so those two are not instrumented.
# If they inlined sync.Map, the whole program would get their copy of it, whose ordering the detector cannot see.
race: ## The same under the race detector, but for the overload test (needs a C compiler)
	CGO_ENABLED=1 go test -tags faults -race -timeout 40m -skip $(OVERLOAD) \
		-gcflags='github.com/apache/rocketmq-client-go/...=-race=false -l' -gcflags='github.com/emirpasic/gods/...=-race=false -l' $(ALL)

check-install: ## Install outside the checkout in every way, and use what was installed (needs git)
	scripts/check-install.sh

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

simulate: ## Run clusters under faults in virtual time, for five minutes; see docs/simulator.md for ARGS
	@go run -tags faults ./tools/lab/cmd/simulate $(ARGS)

chaos: ## The long fault runs (Linux; about 15 minutes on two cores)
	go test -tags faults -count=1 -timeout 30m -run TestLoneBrokerSurvivesKills ./tools/lab/tests/failures -v -kills 100
	cd tools/lab && go run ./cmd/chaos run
	cd tools/lab && go run ./cmd/chaos run -seed 17 -seeds 6
	cd tools/lab && go run ./cmd/chaos run -reshape -seeds 4 -faults 5 -parallel 2
	cd tools/lab && go run ./cmd/chaos run -secure -seeds 2

bench: ## Measure Perigee beside its peers; see docs/benchmark.md for ARGS
	go run ./tools/lab/cmd/bench $(ARGS)

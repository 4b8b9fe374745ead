# Test packages run one at a time: they start servers and measure time.
TEST = DISTLOCK_TEST_STRICT=1 go test -race -p 1 -count=1 -timeout 20m
MODULES = . migration bench

.PHONY: test setup lint api baseline cross torture bench

test: setup
	for module in $(MODULES); do (cd $$module && $(TEST) ./...) || exit; done

setup: bin/etcd
	@sh internal/testserver/install.sh

lint: bin/golangci-lint
	for module in $(MODULES); do (cd $$module && $(CURDIR)/bin/golangci-lint run ./... && go vet ./...) || exit; done

MODULE = $(shell go list -m)

# apidiff exits with 0 whatever it finds.
api: bin/apidiff
	@changes=$$(bin/apidiff -m api.baseline $(MODULE)) && echo "$$changes" && test -z "$$changes"

baseline: bin/apidiff
	GOFLAGS=-trimpath bin/apidiff -m -w api.baseline $(MODULE)

# Unoptimised code shows the same errors, sooner.
cross:
	for target in darwin/arm64 windows/amd64; do \
		GOOS=$${target%/*} GOARCH=$${target#*/} go build -gcflags='all=-N -l' $$(go list ./... | grep -v -e /internal/ -e /examples/) || exit; \
	done

FAULTS ?= 200
TRIALS ?= 100
SEED ?= 0
torture: setup
	$(TEST) -timeout 3h -v ./internal/torture -run 'TestTorture/$(ON)|TestToldFirst/$(ON)' -faults $(FAULTS) -trials $(TRIALS) -seed $(SEED)

BENCH ?= .
bench: setup
	cd bench && DISTLOCK_TEST_STRICT=1 go test -timeout 2h -run '^$$' -bench '$(BENCH)' -benchtime 1x -update

bin/etcd: tools/go.mod
	go -C tools build -o ../$@ go.etcd.io/etcd/server/v3

bin/golangci-lint: tools/go.mod
	go -C tools build -o ../$@ github.com/golangci/golangci-lint/v2/cmd/golangci-lint

bin/apidiff: tools/go.mod
	go -C tools build -o ../$@ golang.org/x/exp/cmd/apidiff

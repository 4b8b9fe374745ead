TEST = DISTLOCK_TEST_STRICT=1 GORACE=atexit_sleep_ms=0 go test $(RACE) -vet=off -count=1 -timeout 20m
RACE ?= -race
MODULES = . interop bench compat

.PHONY: test long simulate setup lint api baseline cross compat topologies torture bench

# The packages that take longest start first. WITHOUT names those to leave out.
PACKAGES = $(filter-out $(addprefix $(MODULE)/,$(WITHOUT)),$(shell go list ./pglock ./zklock ./etcdlock ./all ./redislock ./mysqllock ./memcachelock \
	./internal/testkit/torture ./cmd/distlock ./conformance ./driver/cas ./filelock ./memlock ./...))

# A package and its servers can keep one processor busy. With more packages at once, healthy leases are lost.
test: setup
	$(TEST) -exec '$(CURDIR)/internal/testkit/testserver/session.sh' -p 2 -parallel 4 -skip '^Test(Long|Topology)' $(PACKAGES)

# $(call having,PREFIX) lists the packages that have a test whose name starts that way.
having = $(sort $(dir $(shell grep -rl --include '*_test.go' '^func $(1)' .)))

# These tests keep the processors busy, so one package runs at a time.
long: setup bin/etcd
	status=0; \
	$(TEST) -p 1 -run '^TestLong' $(call having,TestLong) || status=1; \
	for module in interop bench; do (cd $$module && $(TEST) -parallel 4 ./...) || status=1; done; \
	exit $$status

FOR ?= 1m
simulate:
	$(TEST) -timeout 0 -v ./internal/testkit/torture -run '^TestSimulation$$' -simulate $(FOR) -stores '$(ON)' -seed $(SEED)

setup:
	@sh internal/testkit/testserver/install.sh
	@# One test runs go mod tidy with no network, and needs these modules in the cache.
	@go list -deps -test all >/dev/null && go list -m all >/dev/null

# With -race, a tool reuses the packages that the tests have compiled.
AS_TESTED = export GOFLAGS="$$(go env GOFLAGS) -race";

lint: bin/golangci-lint
	$(AS_TESTED) for module in $(MODULES); do (cd $$module && $(CURDIR)/bin/golangci-lint run ./... && go vet ./... && go mod tidy -diff) || exit; done

MODULE = $(shell go list -m)

api: bin/apidiff
	$(AS_TESTED) sh tools/api.sh

baseline: bin/apidiff
	GOFLAGS=-trimpath bin/apidiff -m -w tools/api.baseline $(MODULE)

# Unoptimised code compiles sooner, and shows the same errors.
cross:
	for target in darwin/arm64 windows/amd64; do \
		GOOS=$${target%/*} GOARCH=$${target#*/} go build -gcflags='all=-N -l -dwarf=false' $$(go list ./... | grep -v -e /internal/ -e /examples/) || exit; \
	done

COUNT ?= 1
compat: $(if $(ON),,topologies)
	cd compat && $(TEST) -timeout 2h -count=$(COUNT) -on '$(ON)'

# These tests repeat the whole conformance suite on clusters, through poolers and as limited users.
topologies: setup bin/etcd
	$(TEST) -p 1 -run '^TestTopology' -count=$(COUNT) -timeout 2h $(call having,TestTopology)

FAULTS ?= 200
TRIALS ?= 100
WAITERS ?= 10000
SEED ?= 0
torture: setup bin/etcd
	$(TEST) -timeout 3h -v ./internal/testkit/torture -run 'TestLongTorture$$/($(ON))' -faults $(FAULTS) -seed $(SEED)
	$(TEST) -v ./internal/testkit/torture -run 'TestLongToldFirst/($(ON))|TestOverload/($(ON))' -trials $(TRIALS) -waiters $(WAITERS)

BENCH ?= .
bench: setup bin/etcd
	cd bench && DISTLOCK_TEST_STRICT=1 go test -timeout 2h -run '^$$' -bench '$(BENCH)' -benchtime 1x -update

TOOL = go -C tools build -ldflags=-w -o ../$@

bin/etcd: tools/go.mod
	$(TOOL) go.etcd.io/etcd/server/v3

bin/golangci-lint: tools/go.mod
	$(TOOL) github.com/golangci/golangci-lint/v2/cmd/golangci-lint

bin/apidiff: tools/go.mod
	$(TOOL) golang.org/x/exp/cmd/apidiff

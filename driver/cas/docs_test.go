package cas_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestStoreInTheDocsPassesTheSuiteFromAnotherModule(t *testing.T) {
	address := testserver.Redis(t).Address
	page := string(locktest.Succeeds(os.ReadFile("../../docs/backends.md"))(t))
	blocks := regexp.MustCompile("(?s)```go\n(package redisstore\n.*?)```").FindAllStringSubmatch(page, -1)
	if len(blocks) != 2 || strings.Count(blocks[0][1], "\n") >= 200 {
		t.Fatalf("want a store of under 200 lines and its test, got %q", blocks)
	}
	suite := testserver.GoOutside(t, map[string]string{"store.go": blocks[0][1], "store_test.go": blocks[1][1]}, "test", "-race", "-vet=off", "-v")
	suite.Env = append(suite.Env, "REDIS_ADDRESS="+address)
	if output, err := suite.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: TestConformance/Permits ") {
		t.Fatalf("%v: %s", err, regexp.MustCompile(`(?m)^.*(=== |--- PASS|--- SKIP|not promised).*\n`).ReplaceAll(output, nil))
	}
}

package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const asProgram = "FLASHSALE_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
	}
	m.Run()
}

func flashsale(t *testing.T, wantCode int, arguments ...string) string {
	t.Helper()
	locktest.Slow(t)
	program := exec.CommandContext(locktest.Within(t, 2*locktest.Timeout), locktest.Succeeds(os.Executable())(t), arguments...)
	program.Env = append(os.Environ(), asProgram+"=1")
	output, _ := program.CombinedOutput()
	if code := program.ProcessState.ExitCode(); code != wantCode {
		t.Fatalf("exit code %d, want %d:\n%s", code, wantCode, output)
	}
	return string(output)
}

func sellsExactlyTheStock(t *testing.T, arguments ...string) {
	t.Helper()
	output := flashsale(t, 0, arguments...)
	counts := regexp.MustCompile(`(?s)killed process.*100 bought, (\d+) had bought already, (\d+) were too late.*OK: sold 100 of 100`).FindStringSubmatch(output)
	if counts == nil {
		t.Fatal(output)
	}
	if refused := locktest.Succeeds(strconv.Atoi(counts[1]))(t) + locktest.Succeeds(strconv.Atoi(counts[2]))(t); refused != 900 {
		t.Fatalf("not every attempt was answered:\n%s", output)
	}
}

func TestSaleOnFiles(t *testing.T) { sellsExactlyTheStock(t) }

func TestLongSaleOnEachStore(t *testing.T) {
	harness.OnEachStore(t, func(t *testing.T, store harness.Store) { sellsExactlyTheStock(t, "-url", store.URL) })
}

func TestSaleWithoutTheLockOversells(t *testing.T) {
	if output := flashsale(t, 1, "-no-lock"); !regexp.MustCompile(`FAILED: .* oversold [1-9]`).MatchString(output) {
		t.Fatal(output)
	}
}

func TestBadInputIsExplained(t *testing.T) {
	for want, arguments := range map[string][]string{
		"inside one process": {"-url", "mem://"},
		"unknown scheme":     {"-url", "reddis://localhost"},
		"is running":         {"-url", "redis://:" + locktest.Secret + "@" + testserver.UnusedAddress(t)},
		"with -url":          {"redis://localhost"},
	} {
		if output := flashsale(t, 2, arguments...); !strings.Contains(output, want) || strings.Contains(output, locktest.Secret) {
			t.Errorf("%q: %s", arguments, output)
		}
	}
}

func TestAuditRefusesAShortfallAndARepeat(t *testing.T) {
	var buyers []string
	for user := range stock - 1 {
		buyers = append(buyers, strconv.Itoa(user))
	}
	for _, ledger := range [][]string{buyers, append(buyers, "0")} {
		if err := audit(io.Discard, ledger); !errors.Is(err, errAudit) {
			t.Errorf("a ledger of %d: %v", len(ledger), err)
		}
	}
}

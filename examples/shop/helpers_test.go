package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const asProgram = "SHOP_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func program(ctx context.Context, t testing.TB, arguments ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, locktest.Succeeds(os.Executable())(t), arguments...)
	command.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	return command
}

// A pair has the URLs of two shop processes.
type pair [2]string

// startPair starts both at once. They must log nothing, and end cleanly with the test.
func startPair(t testing.TB, arguments ...string) (shops pair) {
	var outputs [len(shops)]io.Reader
	for i := range shops {
		shop, complaints := program(context.Background(), t, append(arguments, "-listen", "127.0.0.1:0")...), new(strings.Builder)
		shop.Stderr, outputs[i] = complaints, locktest.Succeeds(shop.StdoutPipe())(t)
		locktest.Must(t, shop.Start())
		t.Cleanup(func() {
			_ = shop.Process.Signal(os.Interrupt)
			if err := shop.Wait(); err != nil || complaints.Len() > 0 {
				t.Errorf("a shop ended with %v:\n%.2000s", err, complaints)
			}
		})
	}
	for i, output := range outputs {
		shops[i] = readURL(t, output)
	}
	return shops
}

func readURL(t testing.TB, output io.Reader) string {
	return strings.TrimSpace(locktest.Succeeds(bufio.NewReader(output).ReadString('\n'))(t))
}

func ask(t testing.TB, method, url string, wantStatus int) string {
	t.Helper()
	request := locktest.Succeeds(http.NewRequestWithContext(t.Context(), method, url, nil))(t)
	response, err := http.DefaultClient.Do(request)
	locktest.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	body := string(locktest.Succeeds(io.ReadAll(response.Body))(t))
	if response.StatusCode != wantStatus {
		t.Fatalf("%s %s: got %d %q, want %d", method, url, response.StatusCode, body, wantStatus)
	}
	return body
}

// A sale is what the database and ab say after a rush.
type sale struct {
	Stock, Remaining, Orders, Buyers int
	// The slower shop's figures.
	seconds, p99Millis float64
}

// rush puts a coupon on sale, and runs ab against both shops at once.
func (shops pair) rush(t testing.TB, coupon string, requests, stock, crowd int) (result sale) {
	t.Helper()
	if _, err := exec.LookPath("ab"); err != nil {
		testserver.Missing(t, "ab")
	}
	ask(t, "PUT", fmt.Sprint(shops[0], "/coupons/", coupon, "?stock=", stock), http.StatusCreated)
	var (
		reports [len(shops)][]byte
		running sync.WaitGroup
	)
	ctx := locktest.Within(t, 3*time.Minute)
	for i, shop := range shops {
		running.Go(func() {
			var err error
			// -l accepts answers of different lengths.
			reports[i], err = exec.CommandContext(ctx, "ab", "-n", strconv.Itoa(requests), "-c", "100", "-l", "-m", "POST",
				fmt.Sprint(shop, "/coupons/", coupon, "/orders?crowd=", crowd)).CombinedOutput()
			if err != nil {
				t.Errorf("ab: %v", err)
			}
		})
	}
	running.Wait()

	accepted := 0
	for _, report := range reports {
		if figure(report, "Complete requests:") != float64(requests) || figure(report, "Failed requests:") != 0 {
			t.Fatalf("not every request was answered:\n%s", report)
		}
		accepted += requests - int(figure(report, "Non-2xx responses:"))
		result.seconds = max(result.seconds, figure(report, "Time taken for tests:"))
		result.p99Millis = max(result.p99Millis, figure(report, "99%"))
	}
	locktest.Must(t, json.Unmarshal([]byte(ask(t, "GET", shops[1]+"/coupons/"+coupon, http.StatusOK)), &result))
	if result.Orders != accepted || result.Remaining != stock-accepted {
		t.Fatalf("%d orders were accepted, but the database has %+v", accepted, result)
	}
	return result
}

// figure gives 0 for a line that ab left out.
func figure(report []byte, title string) (number float64) {
	if found := regexp.MustCompile(title + ` +([\d.]+)`).FindSubmatch(report); found != nil {
		number, _ = strconv.ParseFloat(string(found[1]), 64)
	}
	return number
}

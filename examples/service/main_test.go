package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const asProgram = "SERVICE_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

// ask returns the status 0 if there is no answer.
func ask(t *testing.T, method, url, key string) (status int, body string) {
	request, _ := http.NewRequestWithContext(t.Context(), method, url, nil)
	request.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, ""
	}
	defer func() { _ = response.Body.Close() }()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, strings.TrimSpace(string(text))
}

func start(t *testing.T, log io.Writer, arguments ...string) (url string, replica *exec.Cmd) {
	replica = exec.CommandContext(t.Context(), locktest.Succeeds(os.Executable())(t), append(arguments, "-listen", "127.0.0.1:0")...)
	replica.Env, replica.Stderr = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0"), log
	output := bufio.NewReader(locktest.Succeeds(replica.StdoutPipe())(t))
	locktest.Must(t, replica.Start())
	t.Cleanup(func() { _ = replica.Wait() })
	return strings.TrimSpace(locktest.Succeeds(output.ReadString('\n'))(t)), replica
}

func TestDyingReplicaTakesRequestsButNoTicks(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	var log locktest.Log
	url, replica := start(t, &log, "-url", "mem://", "-orders", filepath.Join(t.TempDir(), "orders"), "-cron", "* * * * * *", "-linger", "1h")
	locktest.Eventually(t, "the job runs", func() bool { return log.Has("sending the report") })
	locktest.Must(t, replica.Process.Signal(syscall.SIGTERM))
	locktest.Eventually(t, "the scheduler stops", func() bool { return log.Has("the scheduler has stopped") })
	if status, body := ask(t, "POST", url+"/orders?item=tea", "key"); status != http.StatusCreated {
		t.Errorf("got %d %q", status, body)
	}
}

func TestThreeReplicasOutliveTheirLeaderAndTheirStore(t *testing.T) {
	t.Parallel()
	store, orders := testserver.Redis(t, "--appendonly", "yes", "--appendfsync", "always"), filepath.Join(t.TempDir(), "orders")
	store.Kill()
	replicas := map[string]*exec.Cmd{}
	for range 3 {
		url, replica := start(t, t.Output(), "-url", "redis://"+store.Address+"?ttl=2s", "-orders", orders, "-linger", "0s")
		replicas[url] = replica
	}
	allAnswer := func(method, path string, want int) {
		t.Helper()
		for url := range replicas {
			locktest.Eventually(t, fmt.Sprint(path, " gives ", want), func() bool { status, _ := ask(t, method, url+path, "first"); return status == want })
		}
	}
	agreedLeader := func() (leader string) {
		t.Helper()
		locktest.Eventually(t, "every replica names the same live leader", func() bool {
			named := map[string]bool{}
			for url := range replicas {
				_, address := ask(t, "GET", url+"/leader", "")
				leader, named[address] = "http://"+address, true
			}
			return len(named) == 1 && replicas[leader] != nil
		})
		return leader
	}
	// Every order so far is sent to every replica at once, until each has confirmed it.
	var answers sync.Map
	placeOrders := func(count int) {
		var clients sync.WaitGroup
		for url := range replicas {
			for item := range count {
				clients.Go(func() {
					t.Run("Order", func(t *testing.T) {
						var status int
						var body string
						locktest.Eventually(t, "the order is confirmed", func() bool {
							status, body = ask(t, "POST", fmt.Sprint(url, "/orders?item=", item), fmt.Sprint("key-", item))
							return status == http.StatusCreated
						})
						if first, _ := answers.LoadOrStore(item, body); first != body {
							t.Errorf("item %d is both %s and %s", item, first, body)
						}
					})
				})
			}
		}
		clients.Wait()
	}

	allAnswer("GET", "/livez", http.StatusOK)
	allAnswer("GET", "/readyz", http.StatusServiceUnavailable)
	allAnswer("POST", "/orders", http.StatusServiceUnavailable)
	store.Start()
	allAnswer("GET", "/readyz", http.StatusOK)
	placeOrders(5)

	leader := agreedLeader()
	locktest.Must(t, replicas[leader].Process.Kill())
	delete(replicas, leader)
	placeOrders(10)
	agreedLeader()

	store.Kill()
	allAnswer("GET", "/leader", http.StatusServiceUnavailable)
	store.Start()
	placeOrders(15)
	agreedLeader()
	if placed := strings.Count(string(locktest.Succeeds(os.ReadFile(orders))(t)), "\n"); placed != 15 {
		t.Errorf("15 orders were placed %d times", placed)
	}
	for _, replica := range replicas {
		locktest.Must(t, replica.Process.Signal(syscall.SIGTERM))
		locktest.Must(t, replica.Wait())
	}
}

func TestPartitionsOutliveARollingRestartAndAKill(t *testing.T) {
	t.Parallel()
	store, orders := "redis://"+testserver.Redis(t).Address+"?ttl=2s&lock_delay=0s", filepath.Join(t.TempDir(), "orders")
	operator := locktest.Open(t, store)
	var replicas []*exec.Cmd
	add := func() {
		_, replica := start(t, t.Output(), "-url", store, "-orders", orders, "-linger", "0s")
		replicas = append(replicas, replica)
	}
	awaitEvenShares := func() {
		t.Helper()
		locktest.Eventually(t, "the live replicas have even shares", func() bool {
			shares, held := map[int]int{}, 0
			for line, err := range operator.List(t.Context(), "ship-") {
				locktest.Must(t, err)
				for _, holder := range line.Holders {
					shares[holder.PID]++
				}
			}
			for _, replica := range replicas {
				share := shares[replica.Process.Pid]
				if extra := share - len(partitions)/len(replicas); extra == 0 || extra == 1 {
					held += share
				} else {
					return false
				}
			}
			return held == len(partitions)
		})
	}

	// Orders arrive all the time, so every handover has some on either side.
	file, placed := locktest.Succeeds(os.Create(orders))(t), make(chan []string, 1)
	ordering, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		var lines []string
		for tick := time.Tick(5 * time.Millisecond); ordering.Err() == nil; <-tick {
			lines = append(lines, fmt.Sprintf("%06d\n", len(lines)))
			_, _ = file.WriteString(lines[len(lines)-1]) // a line that is missing fails the test
		}
		_ = file.Close()
		placed <- lines
	}()
	for range 3 {
		add()
	}
	awaitEvenShares()
	for range 3 {
		add()
		locktest.Must(t, replicas[0].Process.Signal(syscall.SIGTERM))
		locktest.Must(t, replicas[0].Wait())
		replicas = replicas[1:]
	}
	awaitEvenShares()
	locktest.Must(t, replicas[0].Process.Kill())
	replicas = replicas[1:]
	awaitEvenShares()

	stop()
	want := <-placed
	var shipped []string
	locktest.Eventually(t, "every order is shipped", func() bool {
		shipped = nil
		for _, name := range partitions {
			text, _ := os.ReadFile(orders + "." + name) // it may not exist yet
			shipped = slices.AppendSeq(shipped, strings.Lines(string(text)))
		}
		return len(shipped) >= len(want)
	})
	if slices.Sort(shipped); !slices.Equal(shipped, want) {
		t.Errorf("%d orders were shipped, and %d different ones, of %d", len(shipped), len(slices.Compact(shipped)), len(want))
	}
}

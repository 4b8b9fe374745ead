package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
)

// runSale deals the attempts out to the processes, as a load balancer would, and counts them by their result.
func runSale(ctx context.Context, shop shop, out io.Writer) (map[string]int, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	results := make(chan string, attempts)
	var workers sync.WaitGroup
	for process := range processes {
		var open []string
		for attempt := process; attempt < attempts; attempt += processes {
			open = append(open, fmt.Sprint("user-", attempt*users/attempts)) // everyone clicks twice
		}
		workers.Go(func() {
			for len(open) > 0 {
				var err error
				if open, err = runWorker(ctx, shop, open, results, out); err != nil {
					fail(err)
				}
			}
		})
	}
	workers.Wait()
	counts := map[string]int{}
	for len(results) > 0 {
		counts[<-results]++
	}
	return counts, context.Cause(ctx)
}

// runWorker gives attempts to one process. If that hangs, runWorker kills it, and returns those that are still open.
func runWorker(ctx context.Context, shop shop, open []string, results chan<- string, out io.Writer) ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	settings, _ := json.Marshal(shop) // strings and a bool always encode
	worker := exec.CommandContext(ctx, self, open...)
	worker.Env, worker.Stderr = append(os.Environ(), shopVariable+"="+string(settings)), os.Stderr
	replies, err := worker.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := worker.Start(); err != nil {
		return nil, err
	}
	for lines := bufio.NewScanner(replies); lines.Scan(); {
		user, result, _ := strings.Cut(lines.Text(), " ")
		if result == hanging {
			fmt.Fprintf(out, "killed process %d while it held the lock; its %d open attempts are made again\n",
				worker.Process.Pid, len(open))
			err := worker.Process.Kill()
			_ = worker.Wait() // it reports the kill
			return open, err
		}
		open = slices.DeleteFunc(open, func(other string) bool { return other == user })
		results <- result
	}
	if err := worker.Wait(); err != nil {
		return nil, fmt.Errorf("a worker failed: %w", err)
	}
	return nil, nil
}

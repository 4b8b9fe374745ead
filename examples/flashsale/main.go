// Flashsale sells 100 items to 500 users from four processes, one item to a
// user, and kills one process while it holds the lock. Only the lock keeps the
// ledger right. It exits with 0 if the audit passes, 1 if it fails, and 2 if
// the sale could not be run.
//
//	go run ./examples/flashsale
//	go run ./examples/flashsale -url redis://localhost:6379
//	go run ./examples/flashsale -no-lock
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"time"
)

const (
	stock       = 100
	users       = 500
	attempts    = 1000
	processes   = 4
	concurrency = 100
	ttl         = 4 * time.Second // the shortest that ZooKeeper grants by default
)

var errAudit = errors.New("the audit failed")

func main() {
	var worker shop
	if json.Unmarshal([]byte(os.Getenv(shopVariable)), &worker) == nil {
		exit(worker.serve(os.Args[1:], os.Stdout))
	}
	lockURL := flag.String("url", "",
		"the lock store, such as redis://localhost:6379 (default: files in a temporary directory)")
	noLock := flag.Bool("no-lock", false, "sell without the lock, to see what it prevents")
	flag.Parse()
	if flag.NArg() > 0 {
		exit(errors.New("it takes no arguments: give the store with -url"))
	}
	exit(run(os.Stdout, strings.TrimSpace(*lockURL), *noLock))
}

func exit(err error) {
	switch {
	case err == nil:
		os.Exit(0)
	case errors.Is(err, errAudit):
		os.Exit(1)
	}
	fmt.Fprintln(os.Stderr, "flashsale:", err)
	os.Exit(2)
}

func run(out io.Writer, lockURL string, noLock bool) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	dir, err := os.MkdirTemp("", "flashsale")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if lockURL == "" {
		lockURL = "file://" + (&url.URL{Path: "/" + strings.TrimPrefix(filepath.ToSlash(dir), "/") + "/locks"}).EscapedPath()
	}
	shop := shop{URL: lockURL, Dir: dir, NoLock: noLock}
	store := "no lock"
	if !noLock {
		if err := shop.check(ctx); err != nil {
			return err
		}
		scheme, _, _ := strings.Cut(lockURL, ":") // the rest may have a password
		store = "locks in " + strings.ToLower(scheme) + "://"
	}
	fmt.Fprintf(out, "%d attempts by %d users for %d items, %d at a time in %d processes, with %s\n",
		attempts, users, stock, concurrency, processes, store)

	began := time.Now()
	results, err := runSale(ctx, shop, out)
	if err != nil {
		return err
	}
	buyers, err := shop.ledger().buyers()
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "%d bought, %d had bought already, %d were too late, in %v\n",
		results[bought], results[repeated], results[soldOut], time.Since(began).Round(10*time.Millisecond))
	return audit(out, buyers)
}

func audit(out io.Writer, buyers []string) error {
	purchases := map[string]int{}
	twice := 0
	for _, buyer := range buyers {
		purchases[buyer]++
		if purchases[buyer] == 2 {
			twice++
		}
	}
	verdict, err := "OK", error(nil)
	if len(buyers) != stock || twice > 0 {
		verdict, err = "FAILED", errAudit
	}
	fmt.Fprintf(out, "%s: sold %d of %d, oversold %d, bought twice %d\n", verdict, len(buyers), stock,
		max(len(buyers)-stock, 0), twice)
	return err
}

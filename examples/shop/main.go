// Shop is an HTTP service on Postgres that sells coupons in limited stock, one
// to a user. Start several on one database, all with the same -strategy.
// docs/choosing.md compares the strategies.
//
//	go run ./examples/shop -db postgres://localhost/shop -listen localhost:8080
//
//	PUT  /coupons/tea?stock=100          puts a coupon on sale
//	POST /coupons/tea/orders?user=ann    orders it: 201, 409 for a second order, 410 if sold out
//	POST /coupons/tea/orders?crowd=500   orders it as one of 500 users, for tools that send one URL
//	GET  /coupons/tea                    counts its orders and buyers
package main

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/fence"
	"github.com/distlock/distlock/pglock"
)

// timeout bounds the startup, each request, and the shutdown.
const timeout = 30 * time.Second

//go:embed schema.sql
var schema string

type settings struct{ db, lockURL, listen, strategy string }

func main() {
	log.SetFlags(0)
	log.SetPrefix("shop: ")
	var given settings
	flag.StringVar(&given.db, "db", "",
		"the database, such as postgres://localhost/shop (default: the PG environment variables)")
	flag.StringVar(&given.lockURL, "lock-url", "",
		"the store of the strategy lock, such as redis://localhost (default: the database)")
	flag.StringVar(&given.listen, "listen", "localhost:8080", "the address to serve")
	flag.StringVar(&given.strategy, "strategy", "lock", "what keeps orders apart: "+strategyNames)
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatal("it takes no arguments: give the database with -db")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, given)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, given settings) error {
	name := strings.ToLower(strings.TrimSpace(given.strategy))
	s := &shop{place: strategies[name]}
	if s.place == nil {
		return fmt.Errorf("there is no -strategy %q: choose %s", given.strategy, strategyNames)
	}
	if name != "lock" && given.lockURL != "" {
		return fmt.Errorf("-strategy %s takes no lock: leave -lock-url out", name)
	}
	starting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var err error
	if s.pool, err = pgxpool.New(ctx, strings.TrimSpace(given.db)); err == nil {
		defer s.pool.Close()
		_, err = s.pool.Exec(starting, schema+fence.PostgresSchema)
	}
	if err != nil {
		return fmt.Errorf("check -db: %w", err)
	}
	if name == "lock" {
		if s.locker, err = openLocker(starting, s.pool, given.lockURL); err != nil {
			return err
		}
		defer func() { _ = s.locker.Close() }()
		if promised := s.locker.Guarantees(); !promised.Fencing || !promised.AcrossProcesses {
			return errors.New("that -lock-url cannot give several shops fencing tokens: choose another store, or leave it out")
		}
	}
	return serve(ctx, strings.TrimSpace(given.listen), s.routes())
}

func openLocker(ctx context.Context, pool *pgxpool.Pool, url string) (*distlock.Locker, error) {
	if url == "" {
		return pglock.New(ctx, pool)
	}
	return distlock.Open(ctx, url)
}

// serve lets running requests finish when ctx ends.
func serve(ctx context.Context, address string, handler http.Handler) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("check -listen: %w", err)
	}
	fmt.Printf("http://%s\n", listener.Addr())
	server := &http.Server{Handler: handler, ReadHeaderTimeout: timeout}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	ending, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return cmp.Or(err, server.Shutdown(ending))
}

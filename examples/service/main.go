// Service is one replica of an order service, as it would run in Kubernetes. It
// starts while the store is down, has probes, elects a leader whose address every replica
// knows, runs a cron job once a tick, places an order once for each Idempotency-Key,
// and ships the orders of its share of the partitions.
//
//	go run ./examples/service -url redis://localhost -listen 127.0.0.1:8080
//	curl 127.0.0.1:8080/leader
//	curl -X POST -H 'Idempotency-Key: 8e03978e' '127.0.0.1:8080/orders?item=tea'
//
// docs/kubernetes.md explains the probes and the order of the shutdown.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/gocronlock"
	"github.com/distlock/distlock/partition"
)

// drainTimeout, together with -linger and the 5 s of Close, must fit in the pod's grace period.
const drainTimeout = 15 * time.Second

func main() {
	url := flag.String("url", os.Getenv("LOCK_URL"), "the lock store (default $LOCK_URL)")
	listen := flag.String("listen", "127.0.0.1:8080", "the address at which other replicas reach this one")
	orders := flag.String("orders", "orders.txt", "the file that all replicas share, in place of a database")
	cron := flag.String("cron", "0 * * * * *", "when to send the report, with seconds")
	linger := flag.Duration("linger", 5*time.Second,
		"how long to take new requests after SIGTERM, while the pod's endpoint is being removed")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *url, *listen, *orders, *cron, *linger)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "service:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, url, listen, orders, cron string, linger time.Duration) (err error) {
	locker, err := distlock.Open(ctx, url, distlock.WithLazyConnect(), distlock.WithLogger(slog.Default()))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, locker.Close()) }() // it waits for the releases if Shutdown has run out of time
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	s := &service{locker: locker, address: listener.Addr().String(), orders: orders}
	scheduler, err := s.schedule(cron)
	if err != nil {
		return err
	}
	fmt.Println("http://" + s.address)

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 5 * time.Second}
	var background sync.WaitGroup
	background.Go(func() { fail(server.Serve(listener)) })
	background.Go(func() { fail(s.lead(ctx)) })
	background.Go(func() { s.followLeader(ctx) })
	shipping := make(chan struct{})
	go func() {
		defer close(shipping)
		fail(partition.Run(ctx, locker, "service", partitions, s.ship))
	}()

	<-ctx.Done() // the leader steps down now, so that its successor starts while requests drain
	if cause := context.Cause(ctx); !errors.Is(cause, context.Canceled) {
		err = cause
	}
	draining, cancel := context.WithTimeout(context.Background(), linger+drainTimeout)
	defer cancel()
	stopped := make(chan error, 1)
	go func() { // first, so that a dying pod wins no tick
		stopped <- scheduler.ShutdownWithContext(draining)
		slog.Info("the scheduler has stopped")
	}()
	time.Sleep(linger)
	<-shipping // Shutdown would end its work before the other replicas are ready for it
	err = errors.Join(err, server.Shutdown(draining), <-stopped, locker.Shutdown(draining))
	background.Wait()
	return err
}

func (s *service) schedule(cron string) (gocron.Scheduler, error) {
	scheduler, err := gocron.NewScheduler()
	if err != nil {
		return nil, err
	}
	_, err = gocronlock.NewJob(scheduler, s.locker, "report", gocron.CronJob(cron, true), func(ctx context.Context) error {
		slog.InfoContext(ctx, "sending the report")
		return nil
	})
	scheduler.Start()
	return scheduler, err
}

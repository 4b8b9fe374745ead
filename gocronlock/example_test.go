package gocronlock_test

import (
	"context"
	"fmt"
	"log"

	"github.com/go-co-op/gocron/v2"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/gocronlock"
	_ "github.com/distlock/distlock/memlock"
)

func ExampleNewJob() {
	locker, err := distlock.Open(context.Background(), "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()
	sent := make(chan string)
	sendReport := func(ctx context.Context) error {
		sent <- "the report is sent"
		return ctx.Err()
	}

	scheduler, err := gocron.NewScheduler()
	if err != nil {
		panic(err)
	}
	defer func() { _ = scheduler.Shutdown() }()
	job, err := gocronlock.NewJob(scheduler, locker, "report", gocron.CronJob("0 3 * * *", false), func(ctx context.Context) error {
		return sendReport(ctx) // ctx ends if the lock is lost
	})
	if err != nil {
		panic(err)
	}
	scheduler.Start()

	fmt.Println(job.RunNow(), <-sent)
	// Output: <nil> the report is sent
}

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

func ExampleNew() {
	locker, err := distlock.Open(context.Background(), "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()
	sent := make(chan string)
	sendReport := func() { sent <- "the report is sent" }

	oncePerTick, err := gocronlock.New(locker)
	if err != nil {
		panic(err)
	}
	scheduler, err := gocron.NewScheduler(gocron.WithDistributedLocker(oncePerTick))
	if err != nil {
		panic(err)
	}
	defer func() { _ = scheduler.Shutdown() }()
	job, err := scheduler.NewJob(gocron.CronJob("0 3 * * *", false), gocron.NewTask(sendReport), gocron.WithName("report"))
	if err != nil {
		panic(err)
	}
	scheduler.Start()

	fmt.Println(job.RunNow(), <-sent)
	// Output: <nil> the report is sent
}

package idempotency_test

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
)

func TestLongReleasesReplayEachOthersRecords(t *testing.T) {
	locktest.Slow(t)
	url, current := "file://"+t.TempDir(), locktest.BuildAt(t, "..", "", "testdata/replica.go")
	for _, release := range locktest.Releases {
		programs := []string{locktest.BuildAt(t, "..", release, "testdata/replica.go"), current}
		for _, request := range []call{
			{body: "text", header: with("Content-Type", "text/plain").header},
			{body: `{"b":2, "a":1}`, header: with("Content-Type", "application/json").header},
			{body: "b=2&a=1", header: with("Content-Type", "application/x-www-form-urlencoded").header},
			upload("B"),
		} {
			mediaType := request.header.Get("Content-Type")
			for first := range programs {
				key := fmt.Sprint(release, mediaType, first)
				for i, response := range []string{"first", "again"} {
					output, err := exec.Command(programs[first^i], url, key, mediaType, request.body, response).CombinedOutput()
					if err != nil || string(output) != "200 first" {
						t.Errorf("%s: request %d: got %q, %v", key, i, output, err)
					}
				}
			}
		}
	}
}

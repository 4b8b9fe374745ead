package testserver

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	dockercontainer "github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/testcontainers/testcontainers-go"
)

// ownImage builds the image that has every server.
var ownImage = sync.OnceValues(func() (string, error) {
	var log strings.Builder
	build := exec.Command("sh", filepath.Join(Root(), "internal", "testserver", "image.sh"))
	build.Stderr = &log
	name, err := build.Output()
	if err != nil {
		return "", fmt.Errorf("build the image of test servers: %w\n%s", err, log.String())
	}
	return strings.TrimSpace(string(name)), nil
})

// Root returns the directory of the repository.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// The reaper is an image that would have to be pulled, and each test removes its own containers.
var disableReaper = sync.OnceValue(func() error { return os.Setenv("TESTCONTAINERS_RYUK_DISABLED", "true") })

type container struct{ testcontainers.Container }

func newContainer(t testing.TB, d description) container {
	t.Helper()
	if exec.Command("docker", "info").Run() != nil {
		t.Fatal("Docker does not answer: start it, or set DISTLOCK_TEST_SERVERS=local")
	}
	image, err := os.Getenv("DISTLOCK_TEST_"+strings.ToUpper(d.product)+"_IMAGE"), disableReaper()
	if image == "" && err == nil {
		image, err = ownImage()
	}
	if err != nil {
		t.Fatal(err)
	}
	port := network.MustParsePort(fmt.Sprint(d.port, "/tcp"))
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	created, err := testcontainers.Run(ctx, image,
		testcontainers.WithNoStart(),
		testcontainers.WithEntrypoint(d.command("/tmp", "0.0.0.0")...),
		testcontainers.WithExposedPorts(port.String()),
		testcontainers.WithConfigModifier(func(config *dockercontainer.Config) { config.User = d.user }),
		testcontainers.WithHostConfigModifier(func(config *dockercontainer.HostConfig) {
			config.PortBindings = network.PortMap{port: {{HostIP: netip.MustParseAddr(loopback), HostPort: strconv.Itoa(d.port)}}}
		}))
	testcontainers.CleanupContainer(t, created, testcontainers.StopTimeout(0))
	if err != nil {
		t.Fatal(err)
	}
	return container{created}
}

func (c container) start() error { return c.Start(context.Background()) }

func (c container) kill() error { return c.Stop(context.Background(), new(time.Duration)) }

func (c container) freeze(frozen bool) error {
	verb := "unpause"
	if frozen {
		verb = "pause"
	}
	return exec.Command("docker", verb, c.GetContainerID()).Run()
}

func (c container) log() string {
	stream, err := c.Logs(context.Background())
	if err != nil {
		return err.Error()
	}
	defer func() { _ = stream.Close() }()
	text, _ := io.ReadAll(stream)
	return string(text)
}

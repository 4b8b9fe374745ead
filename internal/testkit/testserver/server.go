// Package testserver starts real servers for tests, on 127.0.0.1.
//
// Each server is described once, by its command line. It runs as a process of
// this machine, or in a container if the test is an [Image].
package testserver

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/faultnet"
)

const (
	loopback     = "127.0.0.1"
	startTimeout = 90 * time.Second
)

// A description says how to run one server.
type description struct {
	// product names the server in messages.
	product string
	// installed is a command or a file pattern that exists if the server is installed.
	installed string
	// user runs the server if the test runs as root.
	user string
	// port is where clients connect.
	port int
	// command returns the command line, given a directory for the data.
	command func(dir string) []string
	// ready returns nil once the server serves.
	ready func(address string) error
	// relay is set if the server has peers.
	relay relay
}

// A Runner is the process or the container of one server.
type Runner interface {
	Start() error
	// Kill stops the server without warning, and keeps its data.
	Kill() error
	// Log returns all that the server has printed.
	Log() string
}

// A Server is a running server, which is removed when its test ends.
type Server struct {
	// Address is its host and port.
	Address string
	// Peers, if it is not nil, carries the connections that the server's peers make to it, at PeerAddress.
	Peers       *faultnet.Network
	PeerAddress string

	t           testing.TB
	description description
	runner      Runner
}

// Root returns the directory of the repository.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..", "..")
}

// Missing ends a test that lacks a program. The test fails in CI and under make, and is skipped otherwise.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" || os.Getenv("DISTLOCK_TEST_STRICT") != "" {
		t.Fatalf("%s is missing: make setup installs it", what)
	}
	t.Skipf("%s is missing: make test installs it", what)
}

// launch starts a server and does not wait for it, because a cluster's members become ready only together.
func launch(t testing.TB, d description) *Server {
	t.Helper()
	if testing.Short() {
		t.Skip("-short starts no server")
	}
	s := &Server{Address: address(d.port), Peers: d.relay.network, PeerAddress: address(d.relay.port), t: t, description: d}
	if image, ok := t.(Image); ok {
		s.runner = image.Container(d.user, "/tmp", d.command("/tmp"))
	} else {
		s.runner = newProcess(t, d)
	}
	t.Cleanup(func() {
		if t.Failed() {
			log := s.Log()
			t.Logf("the end of the log of %s at %s:\n%s", d.product, s.Address, log[max(len(log)-2000, 0):])
		}
	})
	s.must(s.runner.Start())
	return s
}

func start(t testing.TB, d description) *Server {
	t.Helper()
	s := launch(t, d)
	s.AwaitReady()
	return s
}

// AwaitReady waits until the server serves.
func (s *Server) AwaitReady() {
	s.t.Helper()
	await(s.t, s.description.product+" at "+s.Address, func() error { return s.description.ready(s.Address) })
}

// Kill crashes the server. Its data stays.
func (s *Server) Kill() { s.t.Helper(); s.must(s.runner.Kill()) }

// Start starts a killed server again, on the same address.
func (s *Server) Start() { s.t.Helper(); s.must(s.runner.Start()) }

// Restart crashes the server, and waits until it serves again.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	s.Start()
	s.AwaitReady()
}

// Wipe removes the data of a killed etcd or ZooKeeper, which must not run in a container.
func (s *Server) Wipe() {
	s.t.Helper()
	s.must(os.RemoveAll(filepath.Join(s.runner.(*process).dir, "data")))
}

// Freeze stops the server's processes until Thaw. A server in a container cannot be frozen.
func (s *Server) Freeze() { s.t.Helper(); s.must(s.runner.(*process).freeze(true)) }

// Thaw lets a frozen server go on.
func (s *Server) Thaw() { s.t.Helper(); s.must(s.runner.(*process).freeze(false)) }

// Log returns all that the server has printed.
func (s *Server) Log() string { return s.runner.Log() }

// Ask sends a request, and returns all that the server says before it hangs up.
func (s *Server) Ask(request string) string {
	s.t.Helper()
	reply, err := converse(s.Address, request, 16<<20)
	s.must(err)
	return reply
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("%s at %s: %v", s.description.product, s.Address, err)
	}
}

func await(t testing.TB, what string, check func() error) {
	t.Helper()
	poll := time.NewTicker(50 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(startTimeout); ; <-poll.C {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s is not ready after %v: %v", what, startTimeout, err)
		}
	}
}

// reservePort returns a TCP port that stays the test's own across restarts. It
// is below the range that outgoing connections use, and a UDP socket of the
// same number marks it as taken for other test processes.
func reservePort(t testing.TB) int {
	t.Helper()
	for range 1000 {
		port := 12000 + rand.N(20000)
		marker, err := net.ListenPacket("udp", address(port))
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = marker.Close() })
		if canBind(port) {
			return port
		}
	}
	t.Fatal("no free port")
	return 0
}

// canBind binds without listening. A child process that is starting could inherit
// a listening socket, and would keep the port busy for a moment.
func canBind(port int) bool {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer func() { _ = syscall.Close(socket) }()
	syscall.CloseOnExec(socket)
	return syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}

// UnusedAddress returns an address on which nobody listens.
func UnusedAddress(t testing.TB) string { return address(reservePort(t)) }

// UnusedPort is UnusedAddress without the host.
func UnusedPort(t testing.TB) string { return strconv.Itoa(reservePort(t)) }

func address(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

// Hosts lists the servers' addresses as a URL does.
func Hosts(servers []*Server) string {
	addresses := make([]string, len(servers))
	for i, s := range servers {
		addresses[i] = s.Address
	}
	return strings.Join(addresses, ",")
}

// shell runs a script, which finds its arguments in $1, $2 and so on.
func shell(script string, arguments ...string) []string {
	return append([]string{"sh", "-ec", script, "sh"}, arguments...)
}

func words(format string, arguments ...any) []string {
	return strings.Fields(fmt.Sprintf(format, arguments...))
}

// converse sends a request and returns all that the server says before it hangs up, up to limit bytes.
func converse(address, request string, limit int64) (string, error) {
	conn, err := net.DialTimeout("tcp", address, time.Second)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(2 * time.Second))
	if _, err := io.WriteString(conn, request); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(io.LimitReader(conn, limit))
	return string(reply), err
}

package redislock_test

import (
	"errors"
	"net/http/httptest"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/redislock"
)

func TestOpenSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	group := testserver.RedisSentinel(t)
	primary, replica, sentinel := group.Nodes[0].Address, group.Nodes[1].Address, group.Sentinels[0].Address
	guarded, noWait := testserver.Redis(t), testserver.Redis(t, "--rename-command", "WAIT", "")
	certs := testserver.NewCertificates(t)
	_, secure := testserver.RedisTLS(t, certs)
	web := httptest.NewServer(nil)
	defer web.Close()
	admin := testserver.RedisClient(t, guarded)
	locktest.Must(t, admin.ACLSetUser(t.Context(), "reader", "on", ">"+locktest.Secret, "+@connection", "+@read", "~*").Err())
	locktest.Must(t, admin.ConfigSet(t.Context(), "requirepass", "another").Err())
	for bad, words := range map[string][]string{
		"redis://:" + locktest.Secret + "@" + guarded.Address:       {"check the user and password"},
		"redis://" + guarded.Address:                                {"check the user and password"},
		"redis://" + locktest.Secret + "@" + guarded.Address:        {"check the user and password"},
		"redis://reader:@" + guarded.Address:                        {"check the user and password"},
		"redis://" + primary + "/0,password=" + locktest.Secret:     {},
		"redis://" + primary + "?pool_size=" + locktest.Secret:      {"pool_size"},
		"redis://" + primary + "?" + locktest.Secret:                {},
		"redis://" + noWait.Address + "?replicas=1":                 {"WAIT", "leave replicas out"},
		"rediss://" + secure + "?tls_ca=" + certs.CA:                {"tls_cert"},
		"redis://" + web.Listener.Addr().String():                   {"check the port"},
		"redis://" + primary + "/99":                                {"database number"},
		"redis://reader:" + locktest.Secret + "@" + guarded.Address: {"+@scripting"},
		"redis://:" + locktest.Secret + "@" + primary + "?tll=5s":   {"tll", "ttl"},
		"redis://" + primary + "/first":                             {"database"},
		"redis://" + primary + "?replicas=all":                      {"whole number"},
		"redis://" + primary + "?prefix={app}":                      {"brace"},
		"redis://" + primary + "?tls_ca=ca.pem":                     {"rediss://"},
		"redis://" + primary + "," + replica:                        {"redis+cluster://"},
		"redis://" + replica:                                        {"replica", "primary"},
		"redis://" + sentinel:                                       {"redis+sentinel://"},
		"redis+cluster://" + primary:                                {"not a cluster"},
		"redis+sentinel://" + primary + "/master":                   {"not a Sentinel"},
		"redis+sentinel://" + sentinel + "/unheard-of":              {"master"},
		"redis+sentinel://" + sentinel:                              {"MASTER"},
	} {
		if err := locktest.OpenFails(t, bad, words...); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
	for _, scheme := range []string{"redis", "rediss", "redis+cluster", "redis+sentinel", "valkey", "valkeys+cluster", "valkey+sentinel"} {
		if err := locktest.OpenFails(t, scheme+"://:"+locktest.Secret+"@"+testserver.UnusedAddress(t)+"/0", "is running"); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("nobody listens: %v", err)
		}
	}
}

func TestURLsMeanWhatTheyMeanToRedisCLI(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t, strings.Fields("--requirepass p@ss --user app on >p:ss ~* &* +@all --user open on nopass ~* &* +@all")...)
	for i, form := range []string{"redis://p%40ss@HOST", "redis://default:p%40ss@HOST/", "REDIS://app:p:ss@HOST/2", "redis://open:@HOST/03"} {
		url, name := strings.Replace(form, "HOST", server.Address, 1), strconv.Itoa(i)
		locktest.Lock(t, locktest.Open(t, url), name)
		if found, err := exec.Command("redis-cli", "-u", url, "EXISTS", "distlock:"+name).Output(); err != nil || string(found) != "1\n" {
			t.Errorf("%s: redis-cli says %q: %v", form, found, err)
		}
	}
}

func TestValkeySchemesMeanTheSame(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server, secure := testserver.RedisTLS(t, certs)
	locktest.Lock(t, locktest.Open(t, "redis://"+server.Address), "job")
	locktest.Refused(t, locktest.Open(t, "valkey://"+server.Address), "job")
	locktest.Refused(t, locktest.Open(t, "valkeys://"+secure+"?"+certs.Params()), "job")
	_ = locktest.OpenFails(t, "valkey+cluster://"+secure+"?"+certs.Params(), "valkeys+cluster://")
}

func TestNewLeavesTheClientAsItIs(t *testing.T) {
	server := testserver.Redis(t)
	client, other := testserver.RedisClient(t, server), locktest.Open(t, "redis://"+server.Address)
	locker := locktest.Succeeds(redislock.New(t.Context(), client))(t)
	locktest.Contend(t, []*distlock.Locker{locker, locker, other}, "job", 20)
	locktest.Lock(t, locker, "job")
	locktest.Must(t, locker.Close())
	locktest.UnlockAtClose(locktest.Succeeds(other.Mutex("job").TryLock(t.Context()))(t))
	locktest.Must(t, client.Ping(t.Context()).Err())

	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"only": server.Address}})
	defer func() { _ = ring.Close() }()
	multi := locktest.Succeeds(redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: server.Address}}},
	}))(t)
	defer func() { _ = multi.Close() }()
	for _, refused := range []redis.UniversalClient{nil, ring, multi, struct{ *redis.Ring }{ring}, struct{ *redis.MultiDBClient }{multi}} {
		if _, err := redislock.New(t.Context(), refused); err == nil {
			t.Errorf("%T was accepted", refused)
		}
	}
}

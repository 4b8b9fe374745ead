package etcdlock_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/etcdlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestOpenSaysWhatIsWrong(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server, secure := testserver.EtcdTLS(t, certs)
	enableAuth(t, server, "distlock/")
	url := "etcd://app:" + locktest.Secret + "@" + server.Address
	for bad, words := range map[string][]string{
		url + "?ttl=1s":                                           {"shorter than 2s"},
		url + "?ttl=500ms":                                        {"shorter than 2s"},
		url + "?perfix=a":                                         {"perfix", "prefix"},
		url + "?prefix=other":                                     {"other", "readwrite"},
		url + "?cacert=ca.pem":                                    {"not supported", "tls_ca"},
		url + "?user=a:" + locktest.Secret:                        {"not supported", "USER:PASSWORD@"},
		url + "?insecure-skip-tls-verify=true":                    {"not supported"},
		url + "?discovery-srv=example.com":                        {"not supported"},
		"etcd:///run/etcd.sock":                                   {"Unix socket"},
		"etcd://http://" + server.Address:                         {"scheme"},
		url + "/locks":                                            {"?prefix="},
		"etcd://" + server.Address:                                {"user and password"},
		"etcd://nobody:" + locktest.Secret + "@" + server.Address: {"user and password"},
		"etcd://" + locktest.Secret + "@" + server.Address:        {"USER:PASSWORD@"},
		"etcds://app:" + locktest.Secret + "@" + secure:           {"tls_ca"},
	} {
		if err := locktest.OpenFails(t, bad, words...); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
	if err := locktest.OpenFails(t, "etcd://app:"+locktest.Secret+"@"+testserver.UnusedAddress(t), "is running"); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("nobody listens: %v", err)
	}
}

func TestNewLeavesTheClientAsItIs(t *testing.T) {
	server := testserver.Etcd(t)
	client, other := testserver.EtcdClient(t, server), locktest.Open(t, "etcd://"+server.Address)
	locker := locktest.Succeeds(etcdlock.New(t.Context(), client))(t)
	locktest.Contend(t, []*distlock.Locker{locker, locker, other}, "job", 20)
	locktest.Lock(t, locker, "job")
	locktest.Must(t, locker.Close())
	locktest.UnlockAtClose(locktest.Succeeds(other.Mutex("job").TryLock(t.Context()))(t))
	locktest.Succeeds(client.Get(t.Context(), "anything"))(t)
	if _, err := etcdlock.New(t.Context(), nil); err == nil {
		t.Error("a nil client was accepted")
	}
	if _, err := etcdlock.New(t.Context(), clientv3.NewCtxClient(t.Context())); err == nil {
		t.Error("a client with no KV was accepted")
	}
}

func TestWaiterSurvivesACompaction(t *testing.T) {
	server := testserver.Etcd(t)
	ctx, client, url := t.Context(), testserver.EtcdClient(t, server), "etcd://"+server.Address
	claims := harness.Etcd(url, client).Claims
	a := locktest.Lock(t, locktest.Open(t, url), "job")
	cutOff, link := locktest.OpenLinked(t, url)
	b := locktest.Start(ctx, cutOff, "job")
	locktest.Claims(t, claims, "job", 2)
	c := locktest.Start(ctx, locktest.Open(t, url), "job")
	locktest.Claims(t, claims, "job", 3)
	locktest.Lasts(t, a, 200*time.Millisecond) // the watches start

	link.Cut()
	locktest.Must(t, a.Unlock(ctx))
	locktest.Succeeds(client.Put(ctx, "unrelated", ""))(t)
	newest := locktest.Succeeds(client.Put(ctx, "unrelated", ""))(t).Header.Revision
	locktest.Succeeds(client.Compact(ctx, newest, clientv3.WithCompactPhysical()))(t)
	link.Heal()
	for _, waiter := range []<-chan locktest.Outcome{b, c} {
		locktest.Must(t, locktest.Granted(t, waiter, locktest.Prompt).Unlock(ctx))
	}
	locktest.Claims(t, claims, "job", 0)
}

func TestWaiterWhoseLeaseWasRevokedQueuesAgain(t *testing.T) {
	server := testserver.Etcd(t)
	ctx, client, url := t.Context(), testserver.EtcdClient(t, server), "etcd://"+server.Address
	claims := harness.Etcd(url, client).Claims
	a := locktest.Lock(t, locktest.Open(t, url), "job")
	b := locktest.Start(ctx, locktest.Open(t, url), "job")
	locktest.Claims(t, claims, "job", 2)
	newest := locktest.Succeeds(client.Get(ctx, "distlock/job/", clientv3.WithLastCreate()...))(t).Kvs[0]
	c := locktest.Start(ctx, locktest.Open(t, url), "job")
	locktest.Claims(t, claims, "job", 3)
	locktest.Lasts(t, a, 200*time.Millisecond) // the watches start

	locktest.Succeeds(client.Revoke(ctx, clientv3.LeaseID(newest.Lease)))(t)
	locktest.Must(t, a.Unlock(ctx))
	second := locktest.Granted(t, c, locktest.Prompt)
	locktest.Claims(t, claims, "job", 2)
	if len(b) > 0 {
		t.Fatalf("%+v", <-b)
	}
	locktest.Must(t, second.Unlock(ctx))
	locktest.Granted(t, b, locktest.Prompt)
}

func TestLongManyLongNamesAreRenewedAndOneThatIsDeletedIsNoticed(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		server := testserver.Etcd(t)
		locker := locktest.Open(t, "etcd://"+server.Address+"?ttl=3s")
		var leases []*distlock.Lease
		for i := range 150 {
			leases = append(leases, locktest.Lock(t, locker, fmt.Sprint(strings.Repeat("\xff", 1021), i)))
		}
		deleted := locktest.Lock(t, locker, "job")
		locktest.Lasts(t, deleted, 4*time.Second)
		locktest.Must(t, harness.Etcd("", testserver.EtcdClient(t, server)).Drop(t.Context(), "distlock", "job"))
		locktest.Lost(t, deleted, locktest.Prompt)
		for _, lease := range leases {
			locktest.Must(t, lease.Unlock(t.Context()))
		}
	})
}

// The delete of one hold arrives while the same Locker holds the name again.
func TestKeyIsUsedAgainUnlessARequestForItMayStillArrive(t *testing.T) {
	server := testserver.Etcd(t)
	ctx, client, url := t.Context(), testserver.EtcdClient(t, server), "etcd://"+server.Address
	locker, link := locktest.OpenLinked(t, url)
	key := func() string {
		return string(locktest.Succeeds(client.Get(ctx, "distlock/job/", clientv3.WithPrefix()))(t).Kvs[0].Key)
	}
	lease := locktest.Lock(t, locker, "job")
	first := key()
	locktest.Must(t, lease.Unlock(ctx))
	if lease = locktest.Lock(t, locker, "job"); key() != first {
		t.Errorf("%s came after %s", key(), first)
	}

	link.HoldRequests()
	unlocked := make(chan error, 1)
	go func() { unlocked <- lease.Unlock(ctx) }()
	<-lease.Context().Done()
	locktest.Eventually(t, "the delete is on its way", func() bool { return link.Pending() > 0 })
	locktest.Lasts(t, locktest.Lock(t, locktest.Open(t, url), "meanwhile"), 100*time.Millisecond) // the rest of it follows
	deliver := link.Strand()
	locktest.Must(t, <-unlocked)
	if lease = locktest.Lock(t, locker, "job"); key() == first {
		t.Error("the key was used again")
	}
	deliver()
	locktest.Lasts(t, lease, 300*time.Millisecond)
	locktest.Must(t, lease.Unlock(ctx))
}

func TestOneCallersErrorFailsNoOtherInItsBatch(t *testing.T) {
	t.Parallel()
	server := testserver.Etcd(t)
	enableAuth(t, server, "distlock/good", "distlock/!")
	locker, link := locktest.OpenLinked(t, "etcd://app:"+locktest.Secret+"@"+server.Address)
	locktest.FailsAlone(t, locker, link, "forbidden")
}

func TestResultThatIsReplacedOrForgottenLeavesNoLease(t *testing.T) {
	server := testserver.Etcd(t)
	ctx, client, info := t.Context(), testserver.EtcdClient(t, server), locktest.Open(t, "etcd://"+server.Address).Driver().Info()
	for _, step := range []struct {
		token, wantToken int64
		forget           bool
		wantLeases       int // One is the Locker's.
	}{{1, 1, false, 2}, {3, 3, false, 2}, {2, 3, false, 2}, {2, 3, true, 2}, {4, 0, true, 1}} {
		if step.forget {
			locktest.Must(t, info.Results.Delete(ctx, "job", step.token))
		} else {
			locktest.Must(t, info.Results.Save(ctx, driver.Result{Key: "job", Value: []byte("value"), Token: step.token, Keep: time.Hour}))
		}
		kept, leases := locktest.Succeeds(info.Results.Load(ctx, "job"))(t), locktest.Succeeds(client.Leases(ctx))(t).Leases
		if kept.Token != step.wantToken || (kept.Value == nil) != (step.wantToken == 0) || len(leases) != step.wantLeases {
			t.Errorf("after %+v there are %+v and %d leases", step, kept, len(leases))
		}
	}
}

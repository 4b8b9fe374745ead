package mysqllock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/mysqllock"
	"github.com/distlock/distlock/once"
)

func TestOpen(t *testing.T) {
	t.Parallel()
	certs := testserver.NewCertificates(t)
	concurrently(t, testserver.MySQLTLS(t, certs), map[string]func(database){
		"SaysWhatIsWrong":                 openSaysWhatIsWrong,
		"URLsAsPeopleTypeThem":            urlsAsPeopleTypeThem,
		"ManyStartTogether":               manyStartTogether,
		"NewIsApartFromYourPool":          newIsApartFromYourPool,
		"YourSettingsChangeNothing":       yourSettingsChangeNothing,
		"InspectionCreatesNothing":        inspectionCreatesNothing,
		"RefusalsAreNotOutages":           refusalsAreNotOutages,
		"RoutersErrorsAreOutages":         routersErrorsAreOutages,
		"LimitedUserFollowsTheAdvice":     inBothModes(limitedUserFollowsTheAdvice),
		"TLSIsUsedAndVerifiedAsRequested": func(d database) { tlsIsUsedAndVerifiedAsRequested(d, certs) },
	})
}

func openSaysWhatIsWrong(d database) {
	d.exec("CREATE USER wrong IDENTIFIED BY 'another'")
	at := "mysql://wrong:" + locktest.Secret + "@" + d.server.Address
	url := at + "/test?"
	for bad, words := range map[string][]string{
		url:                                    {"check the user"},
		url + "mdoe=row":                       {"mdoe", "spelling", "mode"},
		url + "mode=advisory":                  {"named or row"},
		url + "max_conns=0":                    {"1 or more"},
		url + "timeout=5":                      {"timeout", "no unit"},
		url + "tls=yes":                        {"skip-verify"},
		url + "tls=true&ssl-mode=DISABLED":     {"disagree"},
		url + "tls=skip-verify&tls_ca=a.pem":   {"tls=true"},
		url + "ssl-crl=revoked.pem":            {"ssl-crl", "not supported"},
		url + "ssl-ca=a.pem&tls_ca=b.pem":      {"keep one"},
		"mysql://root@unix(/run/my.sock)/test": {"HOST:PORT", "socket"},
		url + "socket=/run/my.sock":            {"host and a socket"},
		at:                                     {"/DATABASE"},
		at + ",127.0.0.1:1/test":               {"several hosts", "primary"},
		"mysql://root@" + d.server.Address + "/shop":                               {"shop", "database's name"},
		"mysql://wrong:" + locktest.Secret + "@tcp(" + d.server.Address + ")/test": {"HOST:PORT"},
	} {
		if err := locktest.OpenFails(d, bad, words...); errors.Is(err, distlock.ErrUnavailable) {
			d.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
	if err := locktest.OpenFails(d, "mysql://app:"+locktest.Secret+"@"+testserver.UnusedAddress(d)+"/test", "is running"); !errors.Is(err, distlock.ErrUnavailable) {
		d.Errorf("nobody listens: %v", err)
	}
}

func urlsAsPeopleTypeThem(d database) {
	d.exec(`CREATE USER 'o''neil' IDENTIFIED BY 'p@ss w/rd'; GRANT ALL ON ` + d.name + `.* TO 'o''neil'`)
	at, socket := d.server.Address+"/"+d.name, d.value("SELECT @@socket")
	encoded := strings.ReplaceAll(socket, "/", "%2F")
	locktest.Lock(d, locktest.Open(d, d.url), "job")
	for _, url := range []string{
		" MariaDB://root@" + at + "/?SSL-Mode=Disabled&Mode=ROW&TTL=5 seconds\n",
		"mysql://o'neil:p%40ss%20w%2Frd@" + at + "?parseTime=True&loc=Local&charset=utf8mb4&timeout=10s",
		"mysql://" + at + "?user=o'neil&password=p%40ss%20w%2Frd",
		"mysql://root@/" + d.name + "?socket=" + socket,
		"mysql://root@localhost/" + d.name + "?socket=(" + socket + ")",
		"mysql://root@(" + socket + ")/" + d.name,
		"mysql://root@" + encoded + "/" + d.name,
		"mysql://root@/" + strings.TrimPrefix(encoded, "%2F") + "/" + d.name,
		"mysql://root@" + at + "?connect-timeout=5000&get-server-public-key=true&clientFoundRows=true",
	} {
		locktest.Refused(d, locktest.Open(d, url), "job")
	}
}

func tlsIsUsedAndVerifiedAsRequested(d database, certs testserver.Certificates) {
	d.exec("CREATE USER secure REQUIRE SSL; CREATE USER certified REQUIRE X509; GRANT ALL ON " + d.name + ".* TO secure, certified")
	at := "@" + d.server.Address + "/" + d.name + "?"
	byName := strings.Replace(at, "127.0.0.1", "localhost", 1) // which the certificate does not list
	for _, url := range []string{
		"secure" + at, "secure" + at + "ssl-mode=REQUIRED", "certified" + at + certs.Params(),
		"certified" + at + "ssl-cert=" + certs.Cert + "&ssl-key=(" + certs.Key + ")",
		"secure" + at + "ssl-mode=VERIFY_IDENTITY&ssl-ca=(" + certs.CA + ")",
		"secure" + byName + "ssl-mode=VERIFY_CA&ssl-ca=" + certs.CA,
	} {
		locktest.Cycle(d, locktest.Open(d, "mysql://"+url), "job")
	}
	for url, word := range map[string]string{
		"secure" + at + "tls=false":                                       "needs TLS",
		"secure" + at + "ssl-ca=" + testserver.NewCertificates(d).CA:      "authority",
		"secure" + byName + "ssl-mode=VERIFY_IDENTITY&ssl-ca=" + certs.CA: "host name",
		"secure" + byName + "ssl-mode=VERIFY_CA&tls_ca=" + certs.CA:       "host name",
		"secure" + at + "tls=true":                                        "tls_ca",
		"secure" + at + "ssl-mode=VERIFY_IDENTITY":                        "tls_ca",
		"secure" + at + certs.Params() + "&tls_server_name=a":             "host name",
	} {
		if err := locktest.OpenFails(d, "mysql://"+url, word); errors.Is(err, distlock.ErrUnavailable) {
			d.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
}

func manyStartTogether(d database) {
	var starting sync.WaitGroup
	defer starting.Wait()
	for range 12 {
		starting.Go(func() {
			locker, err := distlock.Open(d.Context(), d.url)
			if err == nil {
				err = errors.Join(locker.Do(d.Context(), "job", func(context.Context) error { return nil }), locker.Close())
			}
			if err != nil {
				d.Error(err)
			}
		})
	}
}

func limitedUserFollowsTheAdvice(d database) {
	user := d.name
	d.exec("CREATE USER " + user + " IDENTIFIED BY '" + locktest.Secret + "'; CREATE TABLE orders (id INT); GRANT SELECT ON orders TO " + user)
	url := strings.Replace(d.url, "root", user+":"+locktest.Secret, 1)
	_, advice, _ := strings.Cut(locktest.OpenFails(d, url, "CREATE TABLE", "GRANT").Error(), ":\n")
	d.exec(strings.ReplaceAll(advice, "the_user", user))

	a, b := locktest.Open(d, url), locktest.Open(d, url)
	lease := locktest.Lock(d, a, "job")
	waiter := locktest.Start(d.Context(), b, "job")
	d.awaitClaims("job", 2)
	locktest.Must(d, b.RaiseTokens(d.Context(), farAhead))
	locktest.Must(d, b.Break(d.Context(), locktest.Succeeds(b.Inspect(d.Context(), "job"))(d).Holders[0]))
	locktest.Lost(d, lease, locktest.Timeout)
	d.expectJustAbove(locktest.Granted(d, waiter, locktest.Timeout).Token(), farAhead)
	locktest.Succeeds(once.Do(d.Context(), a, "key", time.Millisecond, func(context.Context) ([]byte, error) { return nil, nil }))(d)
	locktest.Eventually(d, "the result is removed", func() bool { return d.value("SELECT COUNT(*) FROM distlock_results") == "0" })
	locktest.Must(d, errors.Join(a.Close(), b.Close()))
	d.expect("SELECT COUNT(*) FROM distlock_leases WHERE LOCATE('\\n', value)", "0")

	locktest.Lock(d, locktest.Open(d, d.url), "root's")
	operator := locktest.Open(d, url)
	locktest.Must(d, operator.Break(d.Context(), locktest.Succeeds(operator.Inspect(d.Context(), "root's"))(d).Holders[0]))
	d.exec("REVOKE UPDATE ON distlock_sequence FROM " + user)
	if _, err := operator.Mutex("job").Lock(locktest.Within(d, locktest.Timeout)); err == nil || !strings.Contains(err.Error(), "GRANT") || errors.Is(err, distlock.ErrUnavailable) {
		d.Errorf("Lock without a right: %v", err)
	}
	d.awaitClaims("job", 0)
}

// The application's settings would each break a lock, and its pool keeps no connection.
func newIsApartFromYourPool(d database) {
	dsn := "root@tcp(" + d.server.Address + ")/" + d.name + "?autocommit=0&readTimeout=1ms&wait_timeout=1&sql_mode='ORACLE'&completion_type='CHAIN'&charset=latin1"
	locker, other := locktest.Succeeds(fromDSN(d.Context(), dsn))(d), locktest.Open(d, d.url)
	defer func() { _ = locker.Close() }()
	d.admin.SetMaxIdleConns(0)
	for turn := range 10 {
		lease := locktest.Lock(d, locker, "job")
		if turn == 0 {
			locktest.Lasts(d, lease, 2*time.Second)
		}
		locktest.Refused(d, other, "job")
		locktest.Must(d, lease.Unlock(d.Context()))
		d.expect("SELECT IS_FREE_LOCK("+jobKey+")", "1")
	}

	config := testserver.MySQLConfig(d.server.Address)
	before := config.FormatDSN()
	locktest.Must(d, locktest.Succeeds(mysqllock.New(d.Context(), config, mysqllock.WithRowLocks()))(d).Close())
	if config.FormatDSN() != before || config.DialFunc != nil {
		d.Errorf("the configuration was changed to %s", config.FormatDSN())
	}
	if _, err := mysqllock.New(d.Context(), config, mysqllock.WithMaxConns(0)); err == nil {
		d.Error("a cap of 0 was accepted")
	}
	config.Net = "registered"
	if _, err := mysqllock.New(d.Context(), config); err == nil || !strings.Contains(err.Error(), "DialFunc") {
		d.Errorf("a registered network: %v", err)
	}
	if _, err := mysqllock.New(d.Context(), nil); err == nil {
		d.Error("a nil configuration was accepted")
	}
}

func yourSettingsChangeNothing(d database) {
	other := locktest.Open(d, d.url)
	for i, params := range []string{
		"sql_select_limit=0&sql_safe_updates=1&max_join_size=1&auto_increment_increment=7&time_zone=%27-09:00%27",
		"character_set_connection=utf16&character_set_results=utf32",
		"unique_checks=0&foreign_key_checks=0&innodb_snapshot_isolation=1&tx_isolation=%27SERIALIZABLE%27",
		"parseTime=true&clientFoundRows=true&interpolateParams=true&columnsWithAlias=true&rejectReadOnly=true&maxAllowedPacket=1024&compress=true",
	} {
		config := locktest.Succeeds(mysql.ParseDSN("root@tcp(" + d.server.Address + ")/" + d.name + "?" + params))(d)
		locker := locktest.Succeeds(mysqllock.New(d.Context(), config, mysqllock.WithRowLocks()))(d)
		d.Cleanup(func() { _ = locker.Close() })
		locktest.Lock(d, locker, "a")
		locktest.Lock(d, locker, "b")
		locktest.Refused(d, other, "a")
		if line := locktest.Succeeds(locker.Inspect(d.Context(), "b"))(d); len(line.Holders) != 1 || line.Holders[0].Foreign {
			d.Errorf("%s: Inspect gives %+v", params, line)
		}
		first := strings.Repeat("é", 4096)
		for _, got := range []string{d.once(locker, fmt.Sprint(i), first), d.once(locker, fmt.Sprint(i), "again"), d.once(other, fmt.Sprint(i), "again")} {
			if got != first {
				d.Errorf("%s: the result is %.20q", params, got)
			}
		}
		locktest.Must(d, locker.Close())
		d.expect("SELECT COUNT(*) FROM distlock_leases WHERE LOCATE('\\n', value)", "0")
	}
}

func inspectionCreatesNothing(d database) {
	d.exec("CREATE USER viewer; GRANT SELECT ON " + d.name + ".* TO viewer")
	for _, user := range []string{"root", "viewer"} {
		locker := locktest.Open(d, strings.Replace(d.url, "root", user, 1), locktest.InspectOnly)
		for line, err := range locker.List(d.Context(), "") {
			d.Errorf("%s: List gives %+v, %v", user, line, err)
		}
		if line := locktest.Succeeds(locker.Inspect(d.Context(), "job"))(d); len(line.Holders) > 0 {
			d.Errorf("%s: Inspect gives %+v", user, line)
		}
		locktest.Must(d, locker.Close())
	}
	d.expect("SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = DATABASE()", "0")
}

func refusalsAreNotOutages(d database) {
	d.exec("CREATE USER locked ACCOUNT LOCK; CREATE USER expired PASSWORD EXPIRE; GRANT ALL ON " + d.name + ".* TO locked, expired")
	errs := []error{
		locktest.OpenFails(d, strings.Replace(d.url, "root", "locked", 1), "unlock"),
		locktest.OpenFails(d, strings.Replace(d.url, "root", "expired", 1), "ALTER USER"),
	}
	config := testserver.MySQLConfig(d.server.Address)
	locktest.Must(d, config.Apply(mysql.BeforeConnect(func(context.Context, *mysql.Config) error { return errors.New("no credentials") })))
	_, err := mysqllock.New(d.Context(), config)
	for _, err := range append(errs, err) {
		if err == nil || errors.Is(err, distlock.ErrUnavailable) {
			d.Errorf("got %v, want a refusal", err)
		}
	}
}

// A router, or a server in offline mode, greets a client with an error packet.
func routersErrorsAreOutages(d database) {
	var number atomic.Uint32
	locker := locktest.Open(d, d.url+"&mode=row", distlock.WithSetting(func(config *driver.Config) {
		dial := config.Dial
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			n := number.Load()
			if n == 0 {
				return dial(ctx, network, address)
			}
			client, router := net.Pipe()
			go func() {
				_, _ = router.Write(append([]byte{10, 0, 0, 0, 0xff, byte(n), byte(n >> 8)}, "not now"...))
				_ = router.Close()
			}()
			return client, nil
		}
	}))
	locktest.Lock(d, locker, "uses the first connection")
	for n, outage := range map[uint32]bool{2003: true, 3032: true, 1047: true, 9001: true, 1130: false} {
		number.Store(n)
		if _, err := locker.Mutex("job").TryLock(d.Context()); err == nil || !strings.Contains(err.Error(), fmt.Sprint(n)) || errors.Is(err, distlock.ErrUnavailable) != outage {
			d.Errorf("error %d: %v", n, err)
		}
	}
	number.Store(0)
	locktest.Cycle(d, locker, "job")
}

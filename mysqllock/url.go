package mysqllock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() {
	distlock.Register("mysql", open)
	distlock.Register("mariadb", open)
}

var (
	knownParams = append([]string{"mode", "max_conns", "user", "password", "socket", "timeout", "allowCleartextPasswords", "tls", "ssl-mode"}, lockurl.TLSParams...)
	// idleParams are common in an application's URL, and have no bearing on locks.
	idleParams = []string{"charset", "collation", "loc", "parsetime", "interpolateparams", "multistatements", "readtimeout", "writetimeout"}
)

func open(ctx context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
	params, chosen, client := target.Params, defaults, mysql.NewConfig()
	user, _ := lockurl.Take(params, "user")
	client.User, client.Passwd = lockurl.TakeCredentials(target)
	client.User, client.DBName = cmp.Or(user, client.User), strings.Trim(target.Path, "/")
	mode, modeErr := lockurl.TakeChoice(params, "mode", "named", "row")
	cleartext, cleartextErr := lockurl.TakeChoice(params, "allowcleartextpasswords", "false", "true", "0", "1")
	chosen.rowLocks, client.AllowCleartextPasswords = mode == "row", cleartext == "true" || cleartext == "1"
	for _, key := range idleParams {
		params.Del(key)
	}
	err := cmp.Or(modeErr, cleartextErr,
		lockurl.TakeCount(params, "max_conns", 1, &chosen.maxConns),
		lockurl.TakeDuration(params, "timeout", &client.Timeout),
		takeAddress(target, client),
		takeTLS(params, client),
		lockurl.RefuseRest(params, knownParams...))
	if err != nil {
		return nil, err
	}
	return connect(ctx, client, chosen, config)
}

func takeAddress(target driver.URL, client *mysql.Config) error {
	if len(target.Hosts) > 1 {
		return errors.New("several hosts are given, and each server has locks of its own: give the one address that always leads to the primary")
	}
	client.Net, client.Addr = "tcp", lockurl.Addresses(target.Hosts, "3306")[0]
	if socket, given := lockurl.Take(target.Params, "socket"); given {
		if client.Addr != "localhost:3306" {
			return errors.New("both a host and a socket are given: keep one")
		}
		client.Net, client.Addr = "unix", socket
	}
	return nil
}

// tlsModes has the spellings of the Go driver and of MySQL's own clients.
var tlsModes = map[string]string{
	"false": "false", "0": "false", "disabled": "false", "disable": "false",
	"preferred": "preferred", "prefer": "preferred",
	"skip-verify": "skip-verify", "required": "skip-verify", "require": "skip-verify",
	"true": "true", "1": "true", "verify-ca": "true", "verify-identity": "true", "verify-full": "true",
}

func takeTLS(params url.Values, client *mysql.Config) (err error) {
	mode := ""
	for _, key := range []string{"tls", "ssl-mode", "sslmode"} {
		text, given := lockurl.Take(params, key)
		meant := tlsModes[strings.ReplaceAll(strings.ToLower(text), "_", "-")]
		if given && meant == "" {
			return fmt.Errorf("%s=%q: choose true, skip-verify, preferred or false", key, text)
		} else if given && mode != "" && meant != mode {
			return errors.New("tls and ssl-mode disagree: keep one")
		}
		mode = cmp.Or(meant, mode)
	}
	hasFiles := slices.ContainsFunc(lockurl.TLSParams, params.Has)
	switch {
	case mode == "" && hasFiles:
		mode = "true"
	case mode == "":
		mode = "preferred"
	case mode == "false" && hasFiles, mode != "true" && params.Has("tls_ca"):
		return errors.New("the tls_ parameters have no effect unless the server is verified: use tls=true")
	case mode == "false":
		return nil
	}
	if client.TLS, err = lockurl.TakeTLS(params, true, ""); err == nil {
		client.TLS.InsecureSkipVerify, client.AllowFallbackToPlaintext = mode != "true", mode == "preferred"
	}
	return err
}

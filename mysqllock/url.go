package mysqllock

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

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
	knownParams = append([]string{"mode", "max_conns", "user", "password", "socket", "timeout", "connect-timeout", "allowCleartextPasswords",
		"tls", "ssl-mode", "ssl-ca", "ssl-cert", "ssl-key"}, lockurl.TLSParams...)
	// ignoredParams are common in an application's URL, and have no bearing on locks.
	ignoredParams = []string{"charset", "collation", "loc", "parsetime", "interpolateparams", "multistatements", "readtimeout", "writetimeout",
		"clientfoundrows", "columnswithalias", "maxallowedpacket", "rejectreadonly", "get-server-public-key"}
	// unsupportedParams are the other parameters of MySQL Shell and of the Go driver.
	unsupportedParams = []string{"ssl-capath", "ssl-crl", "ssl-crlpath", "ssl-cipher", "tls-version", "tls-versions", "tls-ciphers", "tls-ciphersuites",
		"auth-method", "server-public-key-path", "compression", "compression-algorithms", "compression-level", "connection-attributes", "local-infile",
		"allowallfiles", "allowfallbacktoplaintext", "allownativepasswords", "allowoldpasswords", "checkconnliveness", "compress",
		"connectionattributes", "serverpubkey", "timetruncate"}
)

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	params, chosen, client := target.Params, defaults, mysql.NewConfig()
	if i := slices.IndexFunc(unsupportedParams, params.Has); i >= 0 {
		return nil, fmt.Errorf("the parameter %s is not supported in a URL: remove it, or configure the client yourself and call mysqllock.New", unsupportedParams[i])
	}
	user, _ := lockurl.Take(params, "user")
	client.User, client.Passwd = lockurl.TakeCredentials(target)
	client.User = cmp.Or(user, client.User)
	mode, modeErr := lockurl.TakeChoice(params, "mode", "named", "row", "lease")
	cleartext, cleartextErr := lockurl.TakeChoice(params, "allowcleartextpasswords", "false", "true", "0", "1")
	chosen.Rows, chosen.Leases, client.AllowCleartextPasswords = mode == "row", mode == "lease", cleartext == "true" || cleartext == "1"
	for _, key := range ignoredParams {
		params.Del(key)
	}
	var milliseconds int
	err := cmp.Or(modeErr, cleartextErr,
		lockurl.TakeCount(params, "max_conns", 1, &chosen.MaxConns),
		lockurl.TakeDuration(params, "timeout", &client.Timeout),
		lockurl.TakeCount(params, "connect-timeout", 0, &milliseconds),
		takeAddress(target, client),
		takeTLS(params, client),
		lockurl.RefuseRest(params, knownParams...))
	if err != nil {
		return nil, err
	}
	client.Timeout = cmp.Or(client.Timeout, time.Duration(milliseconds)*time.Millisecond)
	return newConnector(client, chosen, config)
}

// takeAddress sets the server and the database. As in MySQL Shell, a socket may
// stand in place of the host: (/run/my.sock), /run%2Fmy.sock or %2Frun%2Fmy.sock.
func takeAddress(target driver.URL, client *mysql.Config) error {
	if len(target.Hosts) > 1 {
		return errors.New("several hosts are given, and each server has locks of its own: give the one address that always leads to the primary")
	}
	host := strings.Join(target.Hosts, "")
	client.Net, client.Addr, client.DBName = "tcp", lockurl.Addresses(target.Hosts, "3306")[0], strings.Trim(target.Path, "/")
	switch socket, given := lockurl.Take(target.Params, "socket"); {
	case given && client.Addr != "localhost:3306":
		return errors.New("both a host and a socket are given: keep one")
	case given:
		client.Net, client.Addr = "unix", unwrapPath(socket)
	case strings.HasPrefix(host, "("):
		socket, database, _ := strings.Cut(host[1:]+target.Path, ")")
		client.Net, client.Addr, client.DBName = "unix", socket, strings.Trim(database, "/")
	case strings.Contains(host, "("):
		return errors.New("the host is written as in a DSN: write HOST:PORT, or give a socket with the parameter socket")
	case strings.Contains(host, "/"):
		client.Net, client.Addr = "unix", host
	case host == "" && strings.Contains(client.DBName, "/"):
		client.Net, client.Addr, client.DBName = "unix", path.Dir("/"+client.DBName), path.Base(client.DBName)
	}
	return nil
}

// unwrapPath removes the parentheses that MySQL Shell allows around a path.
func unwrapPath(text string) string {
	if strings.HasPrefix(text, "(") && strings.HasSuffix(text, ")") {
		return text[1 : len(text)-1]
	}
	return text
}

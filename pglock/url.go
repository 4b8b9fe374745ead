package pglock

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lockurl"
)

const ownParams = "ttl, prefix, mode, pooler, max_conns, max_locks"

func init() {
	distlock.Register("postgres", open)
	distlock.Register("postgresql", open)
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	chosen := defaults
	mode, modeErr := lockurl.TakeChoice(target.Params, "mode", "advisory", "row", "lease")
	pooler, poolerErr := lockurl.TakeChoice(target.Params, "pooler", "none", "session")
	chosen.Rows, chosen.Leases, chosen.sessionPooler = mode == "row", mode == "lease", pooler == "session"
	err := cmp.Or(modeErr, poolerErr,
		lockurl.TakeCount(target.Params, "max_conns", 1, &chosen.MaxConns),
		lockurl.TakeCount(target.Params, "max_locks", 1, &chosen.MaxLocks))
	if err != nil {
		return nil, err
	}
	poolConfig, err := parseTarget(target)
	if err != nil {
		return nil, err
	}
	if err := applyLibpqParams(poolConfig.ConnConfig, config.Dial); err != nil {
		return nil, err
	}
	return newConnector(poolConfig, chosen, config)
}

var (
	keyword      = regexp.MustCompile(`^[a-z_][a-z0-9_.]*$`)
	hostWithPort = regexp.MustCompile(`(^|,)[\w.-]+:\d+(,|$)`)
	quoting      = strings.NewReplacer(`\`, `\\`, `'`, `\'`)
)

// parseTarget leaves the rest of the URL to pgx, which also reads the PG
// environment variables. What pgx does not know, the server judges as a setting.
func parseTarget(target driver.URL) (*pgxpool.Config, error) {
	params := target.Params
	user, password := lockurl.TakeCredentials(target)
	hosts, ports := make([]string, len(target.Hosts)), make([]string, len(target.Hosts))
	for i, address := range target.Hosts {
		var err error
		if hosts[i], ports[i], err = net.SplitHostPort(address); err != nil {
			hosts[i] = strings.Trim(address, "[]")
		}
	}
	if strings.Join(ports, "") == "" {
		ports = nil // so that PGPORT counts
	}
	for i := range ports {
		ports[i] = cmp.Or(ports[i], "5432")
	}
	if hostWithPort.MatchString(params.Get("host")) {
		return nil, errors.New("the parameter host has a port: write postgres://HOST:PORT,HOST:PORT/DATABASE")
	}
	setDefault(params, "host", strings.Join(hosts, ","))
	setDefault(params, "port", strings.Join(ports, ","))
	setDefault(params, "user", user)
	setDefault(params, "dbname", strings.Trim(target.Path, "/"))
	for key, on := range map[string]string{"ssl": "true", "requiressl": "1"} { // libpq's other spellings of sslmode
		if strings.EqualFold(params.Get(key), on) {
			params.Del(key)
			setDefault(params, "sslmode", "require")
		}
	}
	if params.Has("sslmode") {
		params.Set("sslmode", strings.ToLower(params.Get("sslmode")))
	}

	var pairs strings.Builder
	for key := range params {
		if !keyword.MatchString(key) {
			return nil, fmt.Errorf("unknown parameter %q: check its spelling against %s and those of libpq", key, ownParams)
		}
		fmt.Fprintf(&pairs, "%s='%s' ", key, quoting.Replace(params.Get(key)))
	}
	poolConfig, err := pgxpool.ParseConfig(pairs.String())
	if err != nil {
		if malformed, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
			malformed.ConnString = "the URL" // it may have a key's password
		}
		return nil, err
	}
	poolConfig.ConnConfig.Password = cmp.Or(password, poolConfig.ConnConfig.Password)
	return poolConfig, nil
}

func setDefault(params url.Values, key, value string) {
	if value != "" && !params.Has(key) {
		params.Set(key, value)
	}
}

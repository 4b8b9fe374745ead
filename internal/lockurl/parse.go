// Package lockurl reads lock URLs as people type them, and keeps passwords out
// of the errors that a mistyped URL causes.
package lockurl

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/distlock/distlock/driver"
)

var (
	schemePattern = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*):(//|/)`)

	// misplacedParam finds a parameter inside another part of the URL. Taking it as
	// text would open another prefix, or put a password where messages may quote it.
	misplacedParam = regexp.MustCompile(`(?i)\?\s*[\w.-]+\s*=|[&;,\s](ttl|prefix|password|pwd)\s*=`)
	ownParam       = regexp.MustCompile(`(?i)\?\s*(ttl|prefix)\s*=`)
	// loginParam finds a parameter in which an @ is to be expected.
	loginParam = regexp.MustCompile(`(?i)(^|&)(user|username|password)=[^&]*`)

	errMisplaced = errors.New("a parameter in the URL is out of place: " +
		"write ? before the first parameter and & before each of the others, " +
		"as in redis://HOST:PORT?password=PASSWORD&prefix=NAME; if that text is not a parameter, write its = as %3D")
	errEncoding = errors.New("the URL is ambiguous: percent-encode special characters in its password and parameters " +
		"(@ is %40, / is %2F, ? is %3F, & is %26, # is %23, % is %25, ; is %3B)")
	errFragment = errors.New("the URL has a #, and no store takes a fragment: " +
		"give a Sentinel's master as master_name=NAME, and percent-encode any other # as %23")
)

var (
	// psql and MySQL Shell decode only percent signs. To other clients, + in a parameter is a space.
	literalSchemes = []string{"postgres", "postgresql", "mysql", "mariadb"}
	// The URL of a local store has a name or a directory, and no servers.
	localSchemes = []string{"mem", "file"}
)

// Parse splits a URL. Unlike net/url it accepts a list of hosts. Its errors show no password.
func Parse(raw string) (driver.URL, error) {
	raw = strings.TrimSpace(raw)
	if raw == "" {
		return driver.URL{}, errors.New("the URL is empty: give one such as redis://localhost:6379, or mem:// in tests")
	}
	scheme := schemePattern.FindStringSubmatch(raw)
	if scheme == nil {
		return driver.URL{}, errors.New("the URL does not start with a scheme: " +
			"write it like redis://HOST:PORT or file:///DIR, without quotes")
	}
	rest := raw[len(scheme[0]):]
	if scheme[2] == "/" {
		rest = "/" + rest
	}
	target := driver.URL{Scheme: strings.ToLower(scheme[1])}
	literal, local := slices.Contains(literalSchemes, target.Scheme), slices.Contains(localSchemes, target.Scheme)
	location, query, _ := strings.Cut(rest, "?")
	authority, path := location, ""
	if slash := strings.IndexByte(location, '/'); slash >= 0 {
		authority, path = location[:slash], location[slash:]
	}
	if err := checkRepeats(rest, authority, path); err != nil && !local {
		return driver.URL{}, err
	}
	switch _, fragment, hasFragment := strings.Cut(rest, "#"); {
	case strings.Contains(authority, ":") && strings.Contains(path+loginParam.ReplaceAllString(query, ""), "@"):
		return driver.URL{}, errEncoding // an unescaped "/" or "?" in a password moves its tail to where messages may quote it
	case literal || !hasFragment:
	case strings.Contains(fragment, "@"):
		return driver.URL{}, errEncoding
	default:
		return driver.URL{}, errFragment
	}
	if misplacedParam.MatchString(location) {
		return driver.URL{}, errMisplaced
	}

	var err error
	if at := strings.LastIndexByte(authority, '@'); at >= 0 {
		if target.User, err = parseUser(authority[:at]); err != nil {
			return driver.URL{}, err
		}
		authority = authority[at+1:]
	}
	if target.Hosts, err = parseHosts(authority, local); err != nil {
		return driver.URL{}, err
	}
	if target.Path, err = url.PathUnescape(path); err != nil {
		return driver.URL{}, errEncoding
	}
	if target.Params, err = parseParams(query, literal); err != nil {
		return driver.URL{}, err
	}
	if err := checkUnique(raw, target.Params); err != nil {
		return driver.URL{}, err
	}
	return target, nil
}

func parseUser(text string) (*url.Userinfo, error) {
	name, password, hasPassword := strings.Cut(text, ":")
	name, nameErr := url.PathUnescape(name)
	password, passwordErr := url.PathUnescape(password)
	switch {
	case nameErr != nil || passwordErr != nil:
		return nil, errEncoding
	case hasPassword:
		return url.UserPassword(name, password), nil
	}
	return url.User(name), nil
}

// parseParams reads + as a space, unless literal is set.
func parseParams(query string, literal bool) (url.Values, error) {
	params := url.Values{}
	for pair := range strings.SplitSeq(query, "&") {
		key, value, _ := strings.Cut(pair, "=")
		key, keyErr := url.QueryUnescape(key)
		key = strings.ToLower(strings.TrimSpace(key))
		// The library's own parameters mean the same on every store. Another prefix would not exclude earlier releases.
		unescape, asQuery := url.PathUnescape, !literal || key == "prefix" || key == "ttl"
		if asQuery {
			unescape = url.QueryUnescape
		}
		decoded, valueErr := unescape(value)
		switch {
		case pair == "":
			continue
		case ownParam.MatchString(value) || !isPassword(key) && misplacedParam.MatchString(value):
			return nil, errMisplaced
		case !isPassword(key) && !isHostParam(key) && hostInValue.MatchString(value):
			return nil, hostListError("a host in the URL follows a parameter, " +
				"so give the parameters last, with any comma inside them as %2C")
		case key == "addr" && strings.ContainsAny(decoded, ",;"):
			return nil, hostListError("the parameter addr has several hosts, so list the hosts before the path")
		case keyErr != nil || valueErr != nil || strings.Contains(key, ";") || asQuery && strings.ContainsAny(value, ";#"):
			return nil, errEncoding
		case !isPassword(key):
			decoded = strings.TrimSpace(decoded)
		}
		if !slices.Contains(params[key], decoded) {
			params.Add(key, decoded)
		}
	}
	return params, nil
}

func checkUnique(raw string, params url.Values) error {
	for key, values := range params {
		switch err := fmt.Errorf("parameter %q is given twice with different values: keep one", key); {
		case len(values) == 1 || key == "addr":
		case isHostParam(key):
			return hostListError("the URL has a parameter for each host, so list the hosts before the path")
		case MayShowPassword(raw, err.Error()):
			return errors.New("a parameter is given twice with different values: " +
				"keep one, or percent-encode & in a password as %26")
		default:
			return err
		}
	}
	return nil
}

func isHostParam(key string) bool {
	return slices.Contains([]string{"addr", "host", "hosts", "port", "endpoints"}, key)
}

func isPassword(key string) bool { return strings.Contains(strings.ToLower(key), "password") }

// Addresses returns hosts as host:port, or this machine if there are none.
func Addresses(hosts []string, defaultPort string) []string {
	if len(hosts) == 0 {
		hosts = []string{""}
	}
	addresses := make([]string, len(hosts))
	for i, address := range hosts {
		host, port, err := net.SplitHostPort(address)
		if err != nil {
			host, port = strings.Trim(address, "[]"), defaultPort
		}
		if host == "" {
			host = "localhost"
		}
		addresses[i] = net.JoinHostPort(host, port)
	}
	return addresses
}

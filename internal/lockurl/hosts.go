package lockurl

import (
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// These find the ways in which other clients list several hosts.
var (
	repeatedScheme = regexp.MustCompile(`^[^?]*?[,;|@\s"'][A-Za-z][\w+.-]*://|^[A-Za-z][\w+.-]*://|\?.*[,;][A-Za-z][\w+.-]*://`)
	// A password may have a bare @ or comma, so only a shape that is unlikely for one counts.
	repeatedLogin = regexp.MustCompile(`@[^@]*(:\d+[,;][^@]*|[,;][^@]*:[^@]*)@|^[^:@]*@[^@]*[,;][^@]*@|^[\w.-]+(:\d+)?[,;][^@]*:[^@]*@`)
	hostInPath    = regexp.MustCompile(`[,;]\s*([^/,;]*@)?([\w.-]+|\[[\w:.]+\])(:\d+([/,;]|$)|/)`)
	hostInValue   = regexp.MustCompile(`^[^:]*[,;]\s*[\w.-]+:\d+([/,;]|$)`)
	badSeparator  = regexp.MustCompile(`(?i)[;|&+\s]|%2C|%3B|:\d+:.*:\d+$`)
	onlyPorts     = regexp.MustCompile(`^\d+$|:\d+-\d+$`)

	hostPattern = regexp.MustCompile(`^(\[[^\]\s]+\]|[^:\[\]\s]*)(:[0-9]+)?$`)
)

// hostListError quotes nothing from the URL, because a mistyped list may have a password anywhere.
func hostListError(cause string) error {
	return errors.New(cause + ": write SCHEME://USER:PASSWORD@HOST:PORT,HOST:PORT/PATH?NAME=VALUE")
}

// checkRepeats refuses a URL that gives each host a part which belongs to all. rest is what follows the scheme.
func checkRepeats(rest, authority, path string) error {
	switch {
	case repeatedScheme.MatchString(rest):
		return hostListError("a host in the URL has a scheme of its own, " +
			"so give the scheme only once, and commas between the hosts")
	case repeatedLogin.MatchString(authority):
		return hostListError("a later host in the URL has its own user and password, " +
			"so give them only once, with any @ or comma inside them as %40 or %2C")
	case authority != "" && hostInPath.MatchString(path) && (strings.Contains(authority, "@") || !strings.Contains(path, "@")):
		return hostListError("a host in the URL follows the path, " +
			"so give the path only once, after the last host, with any comma inside it as %2C")
	}
	return nil
}

// checkHost refuses an item of a list of servers that is not one server.
func checkHost(host string, inList bool) error {
	switch {
	case strings.Contains(host, "="):
		return errMisplaced
	case inList && (strings.ContainsAny(host, `(){}"'`) || strings.Contains(host, "[") != strings.Contains(host, "]")):
		return hostListError("the hosts in the URL are in brackets or quotes, so leave those out")
	case strings.HasPrefix(host, "[") && strings.Count(host, "]") == 1 && !strings.ContainsAny(host, "; "): // IPv6
	case badSeparator.MatchString(host):
		return hostListError("the hosts in the URL are not separated by commas")
	case onlyPorts.MatchString(host) && (inList || strings.Contains(host, "-")):
		return hostListError("the URL has several ports for one host, so repeat the host for each")
	}
	return nil
}

// parseHosts reads a list of servers, or the name of a local store.
func parseHosts(list string, local bool) ([]string, error) {
	var hosts []string
	for host := range strings.SplitSeq(list, ",") {
		host = strings.TrimSpace(host)
		if host == "" {
			continue
		}
		if err := checkHost(host, strings.Contains(list, ",")); err != nil && !local {
			return nil, err
		}
		parts := hostPattern.FindStringSubmatch(host)
		if parts == nil {
			return nil, errors.New("a host in the URL is malformed: " +
				"write HOST, HOST:PORT or [IPV6]:PORT, with commas between hosts and the scheme only once")
		}
		if parts[2] != "" {
			if port, err := strconv.ParseUint(parts[2][1:], 10, 16); err != nil || port == 0 {
				return nil, errors.New("a port in the URL is not between 1 and 65535")
			}
		}
		host, err := url.PathUnescape(host)
		if err != nil {
			return nil, errEncoding
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

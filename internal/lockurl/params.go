package lockurl

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
)

// Take removes a parameter and returns its value.
func Take(params url.Values, key string) (string, bool) {
	value, given := params.Get(key), params.Has(key)
	params.Del(key)
	return value, given
}

// TakeCount removes a parameter that is a whole number no less than least, and stores it if it was given.
func TakeCount(params url.Values, key string, least int, count *int) error {
	text, given := Take(params, key)
	if !given {
		return nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least {
		return fmt.Errorf("%s=%q: give a whole number, %d or more", key, text, least)
	}
	*count = n
	return nil
}

// TakeDuration removes a parameter that is a duration, and stores it if it was given.
func TakeDuration(params url.Values, key string, duration *time.Duration) (err error) {
	if text, given := Take(params, key); given {
		if *duration, err = ParseDuration(text); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

// TakeCredentials returns the user and password, from their parameters or else from before the hosts.
func TakeCredentials(target driver.URL) (username, password string) {
	username, _ = Take(target.Params, "username")
	password, _ = Take(target.Params, "password")
	inURL, _ := target.User.Password()
	return cmp.Or(username, target.User.Username()), cmp.Or(password, inURL)
}

// TakeChoice removes a parameter that is one of choices, in any letter case. The first is the default.
func TakeChoice(params url.Values, key string, choices ...string) (string, error) {
	text, given := Take(params, key)
	if !given {
		return choices[0], nil
	}
	if choice := strings.ToLower(text); slices.Contains(choices, choice) {
		return choice, nil
	}
	return "", fmt.Errorf("%s=%q: choose %s", key, text, strings.Join(choices, " or "))
}

// RefuseRest reports a parameter that nobody has taken. known lists the backend's own.
func RefuseRest(params url.Values, known ...string) error {
	if len(params) == 0 {
		return nil
	}
	return fmt.Errorf("unknown parameter %q: check its spelling against %s",
		slices.Sorted(maps.Keys(params))[0], strings.Join(append([]string{"ttl", "prefix", "connect", "lock_delay"}, known...), ", "))
}

var (
	unitPattern = regexp.MustCompile(`[a-z]+`)
	shortUnits  = map[string]string{
		"msec": "ms", "msecs": "ms", "millis": "ms", "millisecond": "ms", "milliseconds": "ms",
		"sec": "s", "secs": "s", "second": "s", "seconds": "s",
		"min": "m", "mins": "m", "minute": "m", "minutes": "m",
		"hr": "h", "hrs": "h", "hour": "h", "hours": "h",
	}
)

// ParseDuration reads "30s", "30 S", "1m30s" or "2 minutes". A bare number is
// refused, because the stores disagree on its unit.
func ParseDuration(text string) (time.Duration, error) {
	compact := unitPattern.ReplaceAllStringFunc(strings.ToLower(text), func(unit string) string {
		if short, ok := shortUnits[unit]; ok {
			return short
		}
		return unit
	})
	if _, err := strconv.ParseFloat(compact, 64); err == nil && !unitPattern.MatchString(compact) {
		return 0, fmt.Errorf("%q has no unit: write %ss for seconds or %sms for milliseconds", text, compact, compact)
	}
	duration, err := time.ParseDuration(unitSpacing.ReplaceAllString(compact, "$1"))
	if err != nil {
		return 0, fmt.Errorf("%q is not a duration: write it like 30s, 500ms or 2m", text)
	}
	return duration, nil
}

var unitSpacing = regexp.MustCompile(`\s*([a-z]+)\s*`)

// TLSParams are the parameters that [TakeTLS] reads.
var TLSParams = []string{"tls_ca", "tls_cert", "tls_key", "tls_server_name"}

// TakeTLS removes the TLS parameters and returns their configuration, or nil
// if the scheme is not secure. secureScheme names the one that is.
func TakeTLS(params url.Values, secure bool, secureScheme string) (*tls.Config, error) {
	if !secure {
		if i := slices.IndexFunc(TLSParams, params.Has); i >= 0 {
			return nil, fmt.Errorf("%s has no effect without TLS: use %s://", TLSParams[i], secureScheme)
		}
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	config.ServerName, _ = Take(params, "tls_server_name")
	if path, given := Take(params, "tls_ca"); given {
		pem, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("tls_ca: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("tls_ca: %q has no certificate: give a PEM file", path)
		}
	}
	certPath, hasCert := Take(params, "tls_cert")
	keyPath, hasKey := Take(params, "tls_key")
	if hasCert != hasKey {
		return nil, errors.New("tls_cert and tls_key go together: give both or neither")
	}
	if hasCert {
		pair, err := tls.LoadX509KeyPair(certPath, keyPath)
		if err != nil {
			return nil, fmt.Errorf("tls_cert and tls_key must name PEM files that match: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

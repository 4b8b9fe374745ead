package idempotency

import (
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// Everything in this file is a stored format.
var (
	// identifying matches the lower-case names of the headers and cookies that may tell callers apart.
	// It errs towards matching: a needless match costs a 422, and a missed one shows a response to another caller.
	identifying = regexp.MustCompile(`auth|token|key|secret|passw|credential|jwt|assertion|sess|sid$|cert|-dn$|` +
		`user|(^|[-_])uid$|login|email|principal|subject|identity|role|group|behalf|impersonat|sudo|client.?id|app(lication)?.?id|` +
		`tenant|account|customer|consumer|merchant|partner|org|workspace|project|team|company|realm|shop`)
	// perAttempt matches those of them that change between the attempts of one caller.
	perAttempt = regexp.MustCompile(`^sec-|user.?agent|idempoten|csrf|xsrf|forgery|verification|captcha|trace|baggage|correlation|` +
		`nonce|signature|timestamp|request.?id$|-(date|time|ip)$`)

	forwardedHost = regexp.MustCompile(`(?i)\bhost="?([^";,]*)`)
	// meshCertificate matches the hash of a certificate in a service mesh, where each replica of one caller has its own.
	meshCertificate = regexp.MustCompile(`Hash=\w+;(Subject="[^"]*";URI=spiffe://)`)
)

// credentials returns the Authorization header or, without one, the sorted cookies.
func credentials(r *http.Request) []string {
	if values := r.Header.Values("Authorization"); strings.Join(values, "") != "" {
		return append([]string{"authorization"}, values...)
	}
	return append([]string{"cookie"}, sortedCookies(r)...)
}

// sortedCookies avoids r.Cookies, which drops cookies that it finds malformed.
func sortedCookies(r *http.Request) (cookies []string) {
	for cookie := range strings.SplitSeq(strings.Join(r.Header.Values("Cookie"), ";"), ";") {
		if cookie = strings.Trim(cookie, " \t"); cookie != "" {
			cookies = append(cookies, cookie)
		}
	}
	slices.Sort(cookies)
	return cookies
}

// callerSigns returns the rest of what tells callers apart, as names and values in turn.
func callerSigns(r *http.Request) (signs []string) {
	add := func(name, value string) {
		if value != "" {
			signs = append(signs, name, value)
		}
	}
	add("host", hostName(r.Host))
	for host := range strings.SplitSeq(strings.Join(r.Header.Values("X-Forwarded-Host"), ","), ",") {
		add("host", hostName(host))
	}
	for _, match := range forwardedHost.FindAllStringSubmatch(strings.Join(r.Header.Values("Forwarded"), ","), -1) {
		add("host", hostName(match[1]))
	}
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		add("certificate", string(r.TLS.PeerCertificates[0].Raw))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		if name != "Authorization" && identifies(name) {
			add(strings.ToLower(name), meshCertificate.ReplaceAllString(strings.Join(r.Header[name], "\n"), "$1"))
		}
	}
	for _, cookie := range sortedCookies(r) { // a gateway's Authorization may be the same for everyone
		if name, _, _ := strings.Cut(cookie, "="); identifies(name) {
			add("cookie", cookie)
		}
	}
	return signs
}

func identifies(name string) bool {
	name = strings.ToLower(name)
	return identifying.MatchString(name) && !perAttempt.MatchString(name)
}

// hostName leaves out the port, and returns "" for an IP address, because those tell replicas apart and not callers.
func hostName(host string) string {
	name := (&url.URL{Host: strings.TrimSpace(host)}).Hostname()
	if _, err := netip.ParseAddr(name); err == nil {
		return ""
	}
	return strings.ToLower(strings.TrimSuffix(name, "."))
}

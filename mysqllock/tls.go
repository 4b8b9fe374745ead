package mysqllock

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/internal/lockurl"
)

// tlsModes has the spellings of the Go driver and of MySQL's own clients.
var tlsModes = map[string]string{
	"false": "false", "0": "false", "disabled": "false", "disable": "false",
	"preferred": "preferred", "prefer": "preferred",
	"skip-verify": "skip-verify", "required": "skip-verify", "require": "skip-verify",
	"true": "true", "1": "true", "verify-ca": "true", "verify-identity": "true", "verify-full": "true",
}

// takeTLSMode returns "" if no mode is given. checksName is set if a given mode asks for the host name to be verified.
func takeTLSMode(params url.Values) (mode string, checksName bool, err error) {
	for _, key := range []string{"tls", "ssl-mode", "sslmode"} {
		text, given := lockurl.Take(params, key)
		text = strings.ReplaceAll(strings.ToLower(text), "_", "-")
		meant := tlsModes[text]
		if given && meant == "" {
			return "", false, fmt.Errorf("%s: choose true, skip-verify, preferred or false", key)
		} else if given && mode != "" && meant != mode {
			return "", false, errors.New("tls and ssl-mode disagree: keep one")
		}
		mode, checksName = cmp.Or(meant, mode), checksName || meant == "true" && text != "verify-ca"
	}
	return mode, checksName, nil
}

func takeTLS(params url.Values, client *mysql.Config) error {
	mode, checksName, err := takeTLSMode(params)
	if err != nil {
		return err
	}
	if mode == "" && (params.Has("ssl-ca") || slices.ContainsFunc(lockurl.TLSParams, params.Has)) {
		mode = "true"
	}
	// MySQL's clients verify only the chain against ssl-ca, unless they are asked for more.
	chainOnly := params.Has("ssl-ca") && !checksName && !params.Has("tls_server_name")
	for _, file := range []string{"ca", "cert", "key"} {
		if name, given := lockurl.Take(params, "ssl-"+file); given && params.Has("tls_"+file) {
			return fmt.Errorf("ssl-%s and tls_%[1]s mean the same file: keep one", file)
		} else if given {
			params.Set("tls_"+file, unwrapPath(name))
		}
	}
	mode = cmp.Or(mode, "preferred")
	switch {
	case mode == "false" && slices.ContainsFunc(lockurl.TLSParams, params.Has), mode != "true" && params.Has("tls_ca"):
		return errors.New("the certificate parameters have no effect unless the server is verified: use tls=true or ssl-mode=VERIFY_CA")
	case mode == "false":
		return nil
	}
	if client.TLS, err = lockurl.TakeTLS(params, true, ""); err != nil {
		return err
	}
	client.TLS.InsecureSkipVerify, client.AllowFallbackToPlaintext = mode != "true" || chainOnly, mode == "preferred"
	if chainOnly {
		client.TLS.VerifyConnection = verifyChain(client.TLS.RootCAs)
	}
	return nil
}

// verifyChain accepts a certificate that roots have signed, whatever host it names.
func verifyChain(roots *x509.CertPool) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
		for _, certificate := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(certificate)
		}
		if _, err := state.PeerCertificates[0].Verify(options); err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
		}
		return nil
	}
}

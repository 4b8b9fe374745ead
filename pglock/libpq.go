package pglock

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/internal/dialer"
)

// unsupportedParams lists the parameters of libpq that pgx lacks, each with the values that ask for nothing more than pgx does.
var unsupportedParams = map[string][]string{
	"gssdelegation":            {"0"},
	"gssencmode":               {"disable", "prefer"},
	"gsslib":                   nil,
	"hostaddr":                 nil,
	"load_balance_hosts":       {"disable"},
	"oauth_client_id":          nil,
	"oauth_client_secret":      nil,
	"oauth_issuer":             nil,
	"oauth_scope":              nil,
	"replication":              {"0", "false", "off", "no"},
	"requirepeer":              nil,
	"requiressl":               {"0"},
	"scram_client_key":         nil,
	"scram_server_key":         nil,
	"ssl":                      nil,
	"ssl_max_protocol_version": {"tlsv1.3"},
	"ssl_min_protocol_version": {"tlsv1", "tlsv1.1", "tlsv1.2"},
	"sslcompression":           {"0", "1"}, // no supported server compresses
	"sslcrl":                   nil,
	"sslcrldir":                nil,
	"sslkeylogfile":            nil,
}

// applyLibpqParams handles the parameters of libpq that pgx would send to the
// server as settings, and makes client dial through dial. Some values are secrets, so no error quotes one.
func applyLibpqParams(client *pgx.ConnConfig, dial dialer.Func) error {
	params := client.RuntimeParams
	take := func(key string) string {
		defer delete(params, key)
		return params[key]
	}
	for key, harmless := range unsupportedParams {
		if value := take(key); value != "" && !slices.Contains(harmless, strings.ToLower(value)) {
			return fmt.Errorf("the parameter %s is not supported: %s", key, strings.Join(append([]string{"remove it"}, harmless...), ", or set it to "))
		}
	}
	params["application_name"] = cmp.Or(params["application_name"], take("fallback_application_name"))

	numbers := map[string]int{}
	for _, key := range []string{"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"} {
		if value := take(key); value != "" {
			number, err := strconv.ParseUint(value, 10, 31)
			if err != nil {
				return fmt.Errorf("the parameter %s must be a whole number, 0 or more", key)
			}
			numbers[key] = int(number)
		}
	}
	enabled, given := numbers["keepalives"]
	keepAlive := net.KeepAliveConfig{
		Enable:   !given || enabled != 0,
		Idle:     time.Duration(numbers["keepalives_idle"]) * time.Second,
		Interval: time.Duration(numbers["keepalives_interval"]) * time.Second,
		Count:    numbers["keepalives_count"],
	}
	client.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if socket, ok := conn.(*net.TCPConn); ok && len(numbers) > 0 {
			_ = socket.SetKeepAliveConfig(keepAlive) // no guarantee depends on it
		}
		return conn, err
	}
	return nil
}

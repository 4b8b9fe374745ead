package testserver

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// The superuser postgres needs no password; every other role does. A server
// with a primary's port is made as a copy of it.
const postgresScript = `dir=$1; primary=$2; key=$3; shift 3
for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done
if [ -d "$dir/data" ]; then
	rm -f "$dir/data/postmaster.pid"
elif [ -n "$primary" ]; then
	pg_basebackup --host 127.0.0.1 --port "$primary" --username postgres --pgdata "$dir/data" --write-recovery-conf --checkpoint fast --no-sync
else
	# A copy takes a tenth of the time of initdb, so the first server leaves one for the others.
	empty=/tmp/distlock-initdb-$(id -u)-$(postgres --version | cksum | cut -d' ' -f1)
	if [ ! -d "$empty" ]; then
		initdb --username postgres --pgdata "$empty.$$" --encoding UTF8 --locale C --no-sync --auth trust
		mv -T "$empty.$$" "$empty" || rm -rf "$empty.$$"
	fi
	cp -a "$empty" "$dir/data"
	printf 'host %s\n' 'all postgres all trust' 'replication postgres all trust' 'all all all scram-sha-256' >"$dir/data/pg_hba.conf"
fi
[ -z "$key" ] || install -m 600 "$key" "$dir/data/server.key"
exec postgres -D "$dir/data" -c unix_socket_directories= -c max_connections=300 -c shared_buffers=64MB \
	-c shared_preload_libraries=plpgsql -c wal_keep_size=64MB -c shared_memory_type=mmap -c dynamic_shared_memory_type=mmap "$@"`

func describePostgres(port int, primaryPort, key string, settings ...string) description {
	return description{
		product: "postgres", installed: "/usr/lib/postgresql/*/bin/postgres", user: "postgres", port: port,
		command: func(dir string) []string {
			arguments := []string{dir, primaryPort, key, "-h", loopback, "-p", strconv.Itoa(port)}
			for _, setting := range settings {
				arguments = append(arguments, "-c", setting)
			}
			return shell(postgresScript, arguments...)
		},
		ready: func(address string) error {
			ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second) // a busy machine is slow to start a backend
			defer cancel()
			conn, err := pgx.Connect(ctx, PostgresURL(address))
			if err != nil {
				return err
			}
			return conn.Close(ctx)
		},
	}
}

// PostgresURL connects to hosts as the superuser. It has parameters, so more can follow an ampersand.
func PostgresURL(hosts string) string {
	return "postgres://postgres@" + hosts + "/postgres?sslmode=disable"
}

// Postgres starts one server. settings are like "work_mem=1MB".
func Postgres(t testing.TB, settings ...string) *Server {
	t.Helper()
	return start(t, describePostgres(reservePort(t), "", "", settings...))
}

// PostgresPrimary is Postgres with a relay, through which a standby reaches the server.
func PostgresPrimary(t testing.TB, settings ...string) *Server {
	t.Helper()
	d := describePostgres(reservePort(t), "", "", settings...)
	d.relay = newRelay(t, d.port)
	return start(t, d)
}

// PostgresTLS starts a server that offers TLS.
func PostgresTLS(t testing.TB, certs Certificates) *Server {
	t.Helper()
	return start(t, describePostgres(reservePort(t), "", certs.Key, "ssl=on", "ssl_cert_file="+certs.Cert))
}

// PostgresStandby starts a synchronous standby of a local primary.
func PostgresStandby(t testing.TB, primary *Server) *Server {
	t.Helper()
	port := reservePort(t)
	return startStandby(t, primary, port, newRelay(t, port))
}

// PostgresStandbyInPlaceOf is PostgresStandby at the address of a server that was killed.
func PostgresStandbyInPlaceOf(t testing.TB, primary, dead *Server) *Server {
	t.Helper()
	dead.must(os.RemoveAll(dead.runner.(*process).dir))
	return startStandby(t, primary, dead.description.port, dead.description.relay)
}

func startStandby(t testing.TB, primary *Server, port int, front relay) *Server {
	t.Helper()
	d := describePostgres(port, strconv.Itoa(primary.description.relay.port), "", "wal_retrieve_retry_interval=200ms")
	d.relay = front
	standby := start(t, d)
	pool := PostgresPool(t, primary)
	defer pool.Close()
	for _, statement := range []string{"ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"} {
		_, err := pool.Exec(t.Context(), statement)
		primary.must(err)
	}
	await(t, "synchronous replication", func() error {
		return pool.QueryRow(t.Context(), "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").Scan()
	})
	return standby
}

// PromotePostgres makes a standby a primary. A statement that waited for that
// would keep a snapshot, which can stall the replay that it waits for.
func PromotePostgres(t testing.TB, standby *Server) {
	t.Helper()
	pool := PostgresPool(t, standby)
	defer pool.Close()
	_, err := pool.Exec(t.Context(), "SELECT pg_promote(wait => false)")
	standby.must(err)
	await(t, "the promoted standby", func() error {
		return pool.QueryRow(t.Context(), "SELECT WHERE NOT pg_is_in_recovery()").Scan()
	})
}

// PgBouncer starts a pooler for a local server, in "transaction" or "session" mode, with that many server connections.
func PgBouncer(t testing.TB, server *Server, mode string, size int) *Server {
	t.Helper()
	d := describePostgres(reservePort(t), "", "")
	d.product, d.installed = "pgbouncer", "/usr/sbin/pgbouncer"
	d.command = func(string) []string {
		return shell(`echo '"postgres" ""' >users; printf '%s\n' "$@" >pgbouncer.ini; exec /usr/sbin/pgbouncer pgbouncer.ini`,
			append([]string{"[databases]", fmt.Sprintf("postgres = host=%s port=%d", loopback, server.description.port)},
				words("[pgbouncer] listen_addr=%s listen_port=%d unix_socket_dir= auth_type=trust auth_file=users pool_mode=%s"+
					" default_pool_size=%d max_client_conn=1000 server_login_retry=1 log_connections=0 log_disconnections=0", loopback, d.port, mode, size)...)...)
	}
	return start(t, d)
}

// PostgresPool returns a plain pool of the superuser.
func PostgresPool(t testing.TB, s *Server) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(context.Background(), PostgresURL(s.Address))
	s.must(err)
	t.Cleanup(pool.Close)
	return pool
}

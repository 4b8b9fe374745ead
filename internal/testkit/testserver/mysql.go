package testserver

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"runtime/pprof"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
)

// The superuser root needs no password, and the database is called test.
const mysqlScript = `dir=$1; shift; PATH=$PATH:/usr/sbin
small="--no-defaults --datadir=$dir/data --tmpdir=$dir --skip-name-resolve --innodb-use-native-aio=0
	--innodb-buffer-pool-size=32M --innodb-log-file-size=8M --aria-pagecache-buffer-size=4M --key-buffer-size=1M"
if [ ! -d "$dir/data" ]; then
	mariadb-install-db $small --skip-test-db --auth-root-authentication-method=normal --debug-no-sync \
		--innodb-flush-method=nosync $(printf "%s\n" "$@" | grep innodb_page_size) >/dev/null
	printf '%s;\n' "CREATE DATABASE IF NOT EXISTS test" "CREATE USER IF NOT EXISTS root" "GRANT ALL ON *.* TO root WITH GRANT OPTION" >"$dir/init.sql"
fi
exec mariadbd $small --init-file="$dir/init.sql" --socket="$dir/socket" --character-set-server=utf8mb4 --max-connections=1000 --log-warnings=1 "$@"`

func describeMySQL(port int, settings ...string) description {
	return description{
		product: "mysql", installed: "/usr/sbin/mariadbd", user: "mysql", port: port,
		command: func(dir string) []string {
			arguments := []string{dir, "--bind-address=" + loopback, "--port=" + strconv.Itoa(port)}
			for _, setting := range settings {
				arguments = append(arguments, "--"+setting)
			}
			return shell(mysqlScript, arguments...)
		},
		ready: func(address string) error {
			db, err := openMySQL(address)
			if err != nil {
				return err
			}
			defer func() { _ = db.Close() }()
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
			defer cancel()
			return db.PingContext(ctx)
		},
	}
}

// MySQL starts one MariaDB server. settings are like "wait_timeout=2".
func MySQL(t testing.TB, settings ...string) *Server {
	t.Helper()
	return start(t, describeMySQL(reservePort(t), settings...))
}

// MySQLTLS starts a server that offers TLS.
func MySQLTLS(t testing.TB, certs Certificates) *Server {
	t.Helper()
	return start(t, describeMySQL(reservePort(t), "ssl_ca="+certs.CA, "ssl_cert="+certs.Cert, "ssl_key="+certs.Key))
}

// RestartMySQL stops a local server in good order, and starts it with other settings.
func RestartMySQL(s *Server, settings ...string) {
	s.t.Helper()
	_, err := MySQLDB(s.t, s).Exec("SHUTDOWN")
	s.must(err)
	p := s.runner.(*process)
	s.must(p.command.Wait())
	p.description = describeMySQL(s.description.port, settings...)
	s.Start()
	s.AwaitReady()
}

// MySQLURL connects to address as the superuser. It has parameters, so more can follow an ampersand.
func MySQLURL(address string) string { return "mysql://root@" + address + "/test?tls=false" }

// MySQLConfig is MySQLURL in the client's own terms.
func MySQLConfig(address string) *mysql.Config {
	config := mysql.NewConfig()
	config.User, config.Net, config.Addr, config.DBName, config.Logger = "root", "tcp", address, "test", &mysql.NopLogger{}
	return config
}

// MySQLDB returns a plain pool of the superuser.
func MySQLDB(t testing.TB, s *Server) *sql.DB {
	t.Helper()
	db, err := openMySQL(s.Address)
	s.must(err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func openMySQL(address string) (*sql.DB, error) {
	connector, err := mysql.NewConnector(MySQLConfig(address))
	if err != nil {
		return nil, err
	}
	return sql.OpenDB(unlabelled{connector}), nil
}

// unlabelled keeps each connection's goroutine from inheriting the profiler
// label by which the suite finds the goroutines that a Locker has left.
type unlabelled struct{ driver.Connector }

func (u unlabelled) Connect(ctx context.Context) (conn driver.Conn, err error) {
	var connecting sync.WaitGroup
	connecting.Go(func() {
		pprof.SetGoroutineLabels(context.Background())
		conn, err = u.Connector.Connect(ctx)
	})
	connecting.Wait()
	return conn, err
}

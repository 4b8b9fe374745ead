package mysqllock

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/distlock/distlock/internal/result"
)

// variables has a server's settings and counters. It lacks those that the server does not know.
type variables map[string]string

// examine refuses a server on which locks would not exclude, and logs what else weakens them.
func (s *store) examine(ctx context.Context) error {
	server := variables{}
	var name, value string
	for _, statement := range []string{
		`SHOW VARIABLES WHERE Variable_name IN ('version', 'read_only', 'wsrep_on', 'group_replication_group_name',
			'group_replication_single_primary_mode', 'log_bin', 'binlog_format', 'sync_binlog', 'innodb_flush_log_at_trx_commit',
			'max_connections', 'max_allowed_packet')`,
		`SHOW GLOBAL STATUS LIKE 'Slaves_running'`,
	} {
		if err := s.query(ctx, statement, func() { server[strings.ToLower(name)] = value }, &name, &value); err != nil {
			return err
		}
	}
	if err := server.refusal(); err != nil {
		return err
	}
	for _, weakness := range server.weaknesses(s.maxConns + poolSize) {
		s.config.Logger.Warn("distlock: " + weakness)
	}
	if s.idleLimit != s.config.TTL {
		s.config.Logger.Info("distlock: the server counts whole seconds, so a dead holder's lock lasts longer than the TTL", "ttl", s.config.TTL, "lasts", s.idleLimit)
	}
	return s.query(ctx, `SELECT CONVERT(IF(@@lower_case_table_names, LOWER(DATABASE()), DATABASE()) USING binary)`, nil, &s.database)
}

// number is the whole number with which a value starts, or 0.
func (v variables) number(name string) int {
	digits, _, _ := strings.Cut(v[name], ".")
	number, _ := strconv.Atoi(digits)
	return number
}

func (v variables) refusal() error {
	switch {
	case v.number("version") < 8:
		return fmt.Errorf("the server's version is %q: use MySQL 8 or MariaDB 10.3, or later", v["version"])
	case v["read_only"] != "OFF":
		return errors.New("this server is read-only, as a replica is, so its locks would not exclude anyone on the primary: give the primary's address")
	case v["wsrep_on"] == "ON":
		return errors.New("this server is a Galera node, and the other nodes would not see its locks: use a server outside the cluster, or another store")
	case v["group_replication_group_name"] != "" && v["group_replication_single_primary_mode"] == "OFF":
		return errors.New("this server is one of several primaries, and the others would not see its locks: use single-primary mode, or another store")
	case v["log_bin"] == "ON" && v["binlog_format"] == "STATEMENT":
		return errors.New("binlog_format is STATEMENT, under which InnoDB cannot write at READ COMMITTED: set it to ROW or MIXED")
	}
	return nil
}

func (v variables) weaknesses(connections int) (found []string) {
	const clock = "so after a crash of the machine tokens rise only if its clock has not gone back, and the latest results may be lost; set it to 1"
	if flush := v["innodb_flush_log_at_trx_commit"]; flush == "0" || flush == "2" {
		found = append(found, "innodb_flush_log_at_trx_commit is "+flush+", "+clock)
	}
	if v["log_bin"] == "ON" && v["sync_binlog"] != "1" {
		found = append(found, "sync_binlog is "+v["sync_binlog"]+", "+clock)
	}
	if v.number("slaves_running") > 0 {
		found = append(found, "this server replicates from another, and locks are not replicated; make sure that every Locker uses this one")
	}
	if v.number("max_connections") <= connections {
		found = append(found, fmt.Sprintf("max_connections is %s, and this Locker alone may make %d; raise it, or lower max_conns", v["max_connections"], connections))
	}
	if v.number("max_allowed_packet") < 4*result.Large {
		found = append(found, "max_allowed_packet is "+v["max_allowed_packet"]+", so large results may not be kept; raise it to 1M")
	}
	return found
}

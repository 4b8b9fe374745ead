package mysqllock

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/distlock/distlock/internal/format"
)

const showVariables = `SHOW VARIABLES WHERE Variable_name IN ('version', 'hostname', 'port', 'read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only',
	'wsrep_on', 'group_replication_group_name', 'group_replication_single_primary_mode', 'group_replication_consistency',
	'group_replication_unreachable_majority_timeout', 'group_replication_member_expel_timeout',
	'log_bin', 'binlog_format', 'sync_binlog', 'innodb_flush_log_at_trx_commit', 'max_connections', 'max_allowed_packet',
	'lower_case_table_names', 'innodb_page_size', 'server_id', 'server_uuid', 'timestamp');
	SHOW GLOBAL STATUS LIKE 'Uptime'`

// variables has a server's settings. It lacks those that the server does not know.
type variables map[string]string

// number is the whole number with which a value starts, or 0.
func (v variables) number(name string) int {
	digits, _, _ := strings.Cut(v[name], ".")
	number, _ := strconv.Atoi(digits)
	return number
}

func (v variables) identity() string { return v["hostname"] + ":" + v["port"] }

func (v variables) isMariaDB() bool { return strings.Contains(v["version"], "MariaDB") }

func (v variables) foldsNames() bool { return v.number("lower_case_table_names") != 0 }

func (v variables) inGroup() bool { return v["group_replication_group_name"] != "" }

// durable reports whether every commit outlasts a crash.
func (v variables) durable() bool {
	return v.number("innodb_flush_log_at_trx_commit")%2 == 1 && (v["log_bin"] != "ON" || v["sync_binlog"] == "1")
}

// longestKey is the length of lock_key in schema.sql, which has room for any prefix and name.
const longestKey = 1800

// longestKey is less on a server with small pages, since InnoDB allows a key three sixteenths of a page.
func (v variables) longestKey() int { return min(v.number("innodb_page_size")*3/16, longestKey) }

// refusal says why locks would not work on the server, or is nil.
func (v variables) refusal() error {
	for _, name := range []string{"read_only", "innodb_read_only", "transaction_read_only", "tx_read_only"} {
		if value, known := v[name]; known && value != "OFF" {
			return readOnlyError{name}
		}
	}
	switch {
	case v.number("version") < 8:
		return fmt.Errorf("the server's version is %q: use MySQL 8 or MariaDB 10.3, or later", v["version"])
	case v["wsrep_on"] == "ON":
		return errors.New("wsrep_on is ON, so this server is a Galera node, and the other nodes would not see its locks: use a server outside the cluster, or another store")
	case v.inGroup() && v["group_replication_single_primary_mode"] == "OFF":
		return errors.New("group_replication_single_primary_mode is OFF, and the other primaries would not see this server's locks: use single-primary mode, or another store")
	case v["log_bin"] == "ON" && v["binlog_format"] == "STATEMENT":
		return errors.New("binlog_format is STATEMENT, under which InnoDB cannot write at READ COMMITTED: set it to ROW or MIXED")
	}
	return nil
}

// warnings describes the settings that weaken the guarantees of a Locker with that many connections.
func (v variables) warnings(connections int) (found []string) {
	const cure = "so a crash can lose the latest results, and every restart starts a grace period; set it to 1"
	if flush := v["innodb_flush_log_at_trx_commit"]; flush == "0" || flush == "2" {
		found = append(found, "innodb_flush_log_at_trx_commit is "+flush+", "+cure)
	}
	if v["log_bin"] == "ON" && v["sync_binlog"] != "1" {
		found = append(found, "sync_binlog is "+v["sync_binlog"]+", "+cure)
	}
	if timeout := v.number("group_replication_unreachable_majority_timeout"); v.inGroup() && (timeout == 0 || timeout >= v.number("group_replication_member_expel_timeout")) {
		found = append(found, fmt.Sprintf("group_replication_unreachable_majority_timeout is %d, so a primary that is cut off from its group renews locks "+
			"while the new primary grants them; set it above 0 and below group_replication_member_expel_timeout", timeout))
	}
	if v.inGroup() && v["group_replication_consistency"] == "EVENTUAL" {
		found = append(found, "group_replication_consistency is EVENTUAL, so a new primary may answer before it has the latest results; set it to BEFORE_ON_PRIMARY_FAILOVER")
	}
	if v.number("max_connections") <= connections {
		found = append(found, fmt.Sprintf("max_connections is %s, and this Locker alone may make %d; raise it, or lower max_conns", v["max_connections"], connections))
	}
	if v.number("max_allowed_packet") < 4*format.LargeResult {
		found = append(found, "max_allowed_packet is "+v["max_allowed_packet"]+", so large results may not be kept; raise it to 1M")
	}
	return found
}

package mysqllock

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
)

// A preflight checks the server behind each new connection of one Locker.
type preflight struct {
	logger      *slog.Logger
	database    string
	connections int // the most that the Locker opens

	latest atomic.Pointer[variables]
	logged sync.Map // its keys are the warnings that were logged
}

// check refuses a server on which locks would not work, and logs each warning once.
func (p *preflight) check(server variables) error {
	if err := server.refusal(); err != nil {
		return err
	}
	if previous := p.latest.Load(); previous != nil && previous.foldsNames() != server.foldsNames() && p.database != strings.ToLower(p.database) {
		return errors.New("lower_case_table_names has changed since Open, and with it the keys of this database's locks: open a new Locker")
	}
	server["epoch"] = server.epoch()
	if previous := p.latest.Load(); previous != nil && previous.durable() == server.durable() && parseEpoch((*previous)["epoch"]).sameRun(parseEpoch(server["epoch"])) {
		server["epoch"] = (*previous)["epoch"]
	}
	if previous := p.latest.Swap(&server); previous != nil && previous.identity() != server.identity() {
		p.logger.Warn("distlock: the address now leads to another server; unless the earlier one is down or read-only, two may hold one lock",
			"earlier", previous.identity(), "now", server.identity())
	}
	for _, warning := range server.warnings(p.connections) {
		if _, logged := p.logged.LoadOrStore(warning, true); !logged {
			p.logger.Warn("distlock: " + warning)
		}
	}
	return nil
}

// variables returns the settings of the latest server that passed. One must have passed.
func (p *preflight) variables() variables { return *p.latest.Load() }

// warnIfReplica is silent if the server does not say. MySQL tells only a user who may read performance_schema.
func (s *store) warnIfReplica(ctx context.Context) {
	statement := `SELECT COUNT(*) FROM performance_schema.replication_applier_status
		WHERE service_state = 'ON' AND channel_name NOT LIKE 'group_replication%'`
	if s.preflight.variables().isMariaDB() {
		statement = `SELECT variable_value FROM information_schema.global_status WHERE variable_name = 'SLAVES_RUNNING'`
	}
	var channels int
	if s.query(ctx, statement, nil, &channels) == nil && channels > 0 {
		s.config.Logger.Warn("distlock: read_only is OFF, but this server replicates from another, whose Lockers would not see its locks; " +
			"give the primary's address and set read_only here, or make sure that every Locker uses this server")
	}
}

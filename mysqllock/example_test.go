package mysqllock_test

import (
	"context"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/mysqllock"
)

// fromDSN is the code in docs/mysql.md.
func fromDSN(ctx context.Context, dsn string) (*distlock.Locker, error) {
	config, err := mysql.ParseDSN(dsn)
	if err != nil {
		return nil, err
	}
	return mysqllock.New(ctx, config)
}

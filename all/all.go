// Package all registers every backend, for programs that choose one by URL
// when they run. Import it for that effect:
//
//	import _ "github.com/distlock/distlock/all"
package all

import (
	// Each registers its schemes.
	_ "github.com/distlock/distlock/etcdlock"
	_ "github.com/distlock/distlock/filelock"
	_ "github.com/distlock/distlock/memcachelock"
	_ "github.com/distlock/distlock/memlock"
	_ "github.com/distlock/distlock/mysqllock"
	_ "github.com/distlock/distlock/pglock"
	_ "github.com/distlock/distlock/redislock"
	_ "github.com/distlock/distlock/zklock"
)

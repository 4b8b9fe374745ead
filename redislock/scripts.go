package redislock

import (
	"embed"
	"fmt"

	"github.com/redis/go-redis/v9"
)

//go:embed lua
var luaFiles embed.FS

var (
	// These take the record of holds as an argument, since it may be on another node while a Cluster slot moves.
	renewScript   = newScript("local record = ARGV[2]\n", "server", "holders", "renew")
	inspectScript = newScript("local record = ARGV[1]\n", "server", "holders", "inspect")

	loadScript = newScript("", "server", "load")
	saveScript = newScript("", "save")
)

// scripts are those that depend on the layout. steps is for tries, releases and raises.
type scripts struct{ steps, marker script }

func newScripts(l layout, watched bool) scripts {
	prelude := fmt.Sprintf("local clustered, watched = %t, %t\n", l.clustered, watched)
	return scripts{
		steps:  newScript(prelude, "server", "record", "uncontended", "holders", "steps"),
		marker: newScript(prelude, "server", "record", "marker"),
	}
}

type script struct{ source, hash string }

// call returns the start of the command that runs the script.
func (s script) call(withSource bool) (command, text string) {
	if withSource {
		return "eval", s.source
	}
	return "evalsha", s.hash
}

// newScript joins Lua files. The last must leave its answer in the variable results, for replica_check.lua to return.
func newScript(prelude string, files ...string) script {
	source := []byte(prelude)
	for _, name := range append(files, "replica_check") {
		text, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source = append(source, text...)
	}
	return script{string(source), redis.NewScript(string(source)).Hash()}
}

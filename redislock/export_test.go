package redislock

import "github.com/distlock/distlock"

// UseSlotKeys gives an idle Locker the keys that the first release chose for every ClusterClient.
func UseSlotKeys(locker *distlock.Locker) {
	s := locker.Driver().(*store)
	s.layout.clustered, s.layout.mirrored = true, false
	s.scripts = newScripts(s.layout, false)
}

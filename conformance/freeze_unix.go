//go:build unix

package conformance

import "syscall"

func (c *child) freeze() { c.scene.must(c.process.Signal(syscall.SIGSTOP)) }
func (c *child) thaw()   { c.scene.must(c.process.Signal(syscall.SIGCONT)) }

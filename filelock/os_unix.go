//go:build unix

package filelock

import (
	"io/fs"
	"syscall"
)

func inode(file fs.FileInfo) uint64 { return file.Sys().(*syscall.Stat_t).Ino }

// descriptorLimit returns how many files the process may have open.
func descriptorLimit() uint64 {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // it fails only for a bad argument
	return uint64(limit.Cur)                             //nolint:unconvert // it is signed on FreeBSD
}

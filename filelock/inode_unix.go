//go:build unix

package filelock

import (
	"io/fs"
	"syscall"
)

func inode(file fs.FileInfo) uint64 { return file.Sys().(*syscall.Stat_t).Ino }

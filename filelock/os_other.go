//go:build !unix

package filelock

import "io/fs"

// inode returns 0. An open file cannot be removed here, so a held lock file is never replaced.
func inode(fs.FileInfo) uint64 { return 0 }

// descriptorLimit returns how many handles a process may have on Windows.
func descriptorLimit() uint64 { return 1 << 24 }

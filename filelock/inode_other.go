//go:build !unix

package filelock

import "io/fs"

// inode need not tell files apart where an open one cannot be removed.
func inode(fs.FileInfo) uint64 { return 0 }

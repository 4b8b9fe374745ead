package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"
)

// partitions share the orders: each has every eighth.
var partitions = []string{"ship-0", "ship-1", "ship-2", "ship-3", "ship-4", "ship-5", "ship-6", "ship-7"}

// ship copies a partition's new orders to a file of its own, and is called again for later ones. That
// file also says how far the partition has come, so a replica that is killed loses and repeats nothing.
// A database would check the token too, against a replica that was frozen; see package fence.
func (s *service) ship(ctx context.Context, name string) (err error) {
	orders, err := os.ReadFile(s.orders)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	file, err := os.OpenFile(s.orders+"."+name, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	shipped, err := io.ReadAll(file)
	lines := bytes.SplitAfter(orders, []byte("\n")) // the last is empty, or still being written
	next := slices.Index(partitions, name) + bytes.Count(shipped, []byte("\n"))*len(partitions)
	for ; err == nil && ctx.Err() == nil && next < len(lines)-1; next += len(partitions) {
		_, err = file.Write(lines[next])
	}
	return err
}

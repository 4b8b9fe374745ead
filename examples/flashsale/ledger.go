package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
)

// A ledger is a file with one buyer on each line. It has no protection of its own.
type ledger string

func (l ledger) buyers() ([]string, error) {
	text, err := os.ReadFile(string(l))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return strings.Fields(string(text)), err
}

func (l ledger) add(buyer string) error {
	file, err := os.OpenFile(string(l), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, buyer)
	return errors.Join(err, file.Close())
}

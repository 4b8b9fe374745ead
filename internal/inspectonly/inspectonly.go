// Package inspectonly lets the command tell a driver that a Locker will take
// no locks, so that opening it creates nothing in the store.
package inspectonly

import (
	"slices"

	"github.com/distlock/distlock/driver"
)

type setting struct{}

func (setting) Backend() string { return "inspectonly" }

// Option is the distlock.Option that marks a Locker.
func Option(config *driver.Config) { config.Settings = append(config.Settings, setting{}) }

// Requested reports whether config has the mark.
func Requested(config driver.Config) bool {
	return slices.Contains(config.Settings, driver.Setting(setting{}))
}

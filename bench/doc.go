// Package bench measures distlock beside other libraries; docs/performance.md
// has the method. It is a module of its own, so that they stay out of users' builds.
package bench

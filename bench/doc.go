// Package bench measures distlock beside other libraries; docs/benchmarks.md
// has the method. It is a module of its own, so that they stay out of users' builds.
package bench

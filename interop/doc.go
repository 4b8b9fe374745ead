// Package interop has only tests. They show that distlock and other
// libraries exclude each other on one name. It is a module of its own, so that
// those libraries stay out of users' builds.
package interop

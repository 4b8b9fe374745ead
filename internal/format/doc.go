// Package format has what several stores keep in the same way: names, ids, owner metadata and results.
// Every encoding here is a stored format, which later releases must go on reading.
package format

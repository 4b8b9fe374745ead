// Package torture has only tests. They run one workload under faults, and judge its history: in a
// simulation on fake time, and with client processes against real clusters. See docs/testing.md.
package torture

package distlock

import "time"

// Remembered counts what the Locker keeps for names and claims.
func (l *Locker) Remembered() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.lines) + len(l.claims) + len(l.renewals)
}

// FreezeTimer delays the lease's expiry timer, as in a process that has just been thawed.
func (lease *Lease) FreezeTimer() {
	l := lease.mutex.locker
	l.mu.Lock()
	defer l.mu.Unlock()
	lease.claim.expiry.Reset(time.Hour)
	l.unscheduleRenewal(lease.claim)
}

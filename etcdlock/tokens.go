package etcdlock

import (
	"cmp"
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
)

// tokens implements [driver.Tokens].
//
// Until the first raise, a hold's sequence is the revision that created its key. A revision cannot be
// set, so a raise stores an offset. From then on the sequence is that offset plus the revision at the
// grant, which covers the claims that were queued already. A name's sequences rise, because the offset
// never falls, and one hold's key is deleted after its grant and no later than the next grant.
type tokens struct{ *store }

// offsetDigits is the fixed width of the offset, which makes its values compare as numbers do.
const offsetDigits = 19

func (s tokens) Raise(ctx context.Context, above int64) (int64, error) {
	state, err := s.readState(ctx)
	// Without an offset, a queued claim's sequence may be far below the revision. So even an offset of 0 is stored.
	if err = cmp.Or(err, state.damage); err != nil || above == 0 || state.Position > above && state.raised {
		return state.Position, err
	}
	// The put makes a revision, so later sequences are greater than above.
	value := fmt.Sprintf("%0*d", offsetDigits, max(above-state.revision, 0))
	isGreater := clientv3.Compare(clientv3.Value(s.offsetKey), ">", value)
	_, err = s.client.Txn(ctx).If(isGreater).Else(clientv3.OpPut(s.offsetKey, value)).Commit()
	return max(state.Position, above), s.classify(err)
}

func (s tokens) RaiseName(ctx context.Context, _ driver.Claim, above int64) error {
	_, err := s.Raise(ctx, above)
	return err
}

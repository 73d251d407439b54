package filestore

import (
	"context"
	"time"

	"github.com/sluice/sluice/throttle"
)

// SpendAt is Spend by the test's clock.
func (s *Store) SpendAt(now time.Time, req throttle.Request) (throttle.Reply, error) {
	return s.spend(context.Background(), req, func() time.Time { return now })
}

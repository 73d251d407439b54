// Package learn works out limits that nobody configured.
package learn

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Book holds the quotas that one downstream has reported.
type Book struct{ maxPause time.Duration }

// A Source says who makes a call and what kind of call it is, as hashes.
type Source struct{ Credential, Kind uint64 }

// A Mark ties an answer to its departure. The zero Mark stands for a call that
// left before the Book existed.
type Mark struct{ seq uint64 }

// An Answer is the end of one attempt.
type Answer struct {
	Source   Source
	Mark     Mark
	SentAt   meter.Time
	Charge   meter.Charge
	Rejected bool // it got a 429, or was never sent
	Unmarked int  // other calls still in flight that left before the Book existed
}

// A Binding is the set of quotas that some calls spend.
type Binding struct{ _ int }

// NewBook returns an empty Book that holds no call for longer than maxPause.
func NewBook(maxPause time.Duration) *Book { return &Book{maxPause} }

// SetMaxPause changes the longest hold.
func (b *Book) SetMaxPause(d time.Duration) { b.maxPause = d }

// Find returns the quotas that bind calls from s, or nil.
func (b *Book) Find(Source) *Binding { return nil }

// Sent records a departure.
func (b *Book) Sent(meter.Time, Source, meter.Charge) Mark { return Mark{1} }

// Answered records the end of an attempt.
func (b *Book) Answered(meter.Time, Answer, []Reading) (review bool) { return false }

// Rate returns the tightest learned rate in calls a second, or zero.
func (b *Book) Rate(meter.Time) float64 { return 0 }

// RestAt returns the time from which the Book may be forgotten.
func (b *Book) RestAt() meter.Time { return 0 }

// ReadyAt returns the earliest time at which own may go, after ahead has gone.
func (b *Binding) ReadyAt(now meter.Time, _, _ meter.Charge) meter.Time { return now }

// Weight returns the largest fraction of a quota that the charge takes.
func (b *Binding) Weight(meter.Charge) float64 { return 0 }

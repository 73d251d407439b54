package storeclient

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// maxUnsentNotes bounds the notes that wait in the outbox. A Ledger keeps no more than that.
const maxUnsentNotes = 256

// A note is something that this process has found out, and has yet to tell the others.
type note struct {
	value string
	until meter.Time
}

// Note tells the other processes that a name has a value until the given time. It
// replaces any unsent note of that name.
func (c *Client) Note(name, value string, until meter.Time) {
	o := &c.outbox
	if o.notes == nil {
		o.notes = map[string]note{}
	}
	_, replaces := o.notes[name]
	if replaces || len(o.notes) < maxUnsentNotes {
		o.notes[name] = note{value, until}
	}
}

// takeNotes moves the notes from the outbox into req.
func (c *Client) takeNotes(now meter.Time, req *Request) {
	req.body.NotesVersion = c.notesVersion
	req.notes, c.outbox.notes = c.outbox.notes, nil
	if len(req.notes) == 0 {
		return
	}
	maps.DeleteFunc(req.notes, func(_ string, n note) bool { return n.until <= now })
	for _, name := range slices.Sorted(maps.Keys(req.notes)) {
		n := req.notes[name]
		req.body.Notes = append(req.body.Notes, throttle.Note{Name: name, Value: n.value, Life: n.until - now})
	}
}

// keepNotes puts the notes of a failed request back in the outbox, except for those
// that have been replaced since. To write a note twice does no harm.
func (c *Client) keepNotes(req *Request) {
	for name, n := range req.notes {
		if _, replaced := c.outbox.notes[name]; !replaced {
			c.Note(name, n.value, n.until)
		}
	}
}

// readNotes returns a reply's notes, less those that this process is about to replace.
func (c *Client) readNotes(req *Request, reply throttle.Reply) []throttle.Note {
	if req.body.Key != c.keys.Own {
		return nil
	}
	c.notesVersion = reply.NotesVersion
	return slices.DeleteFunc(reply.Notes, func(n throttle.Note) bool {
		_, replaced := c.outbox.notes[n.Name]
		return replaced
	})
}

// ReadNotes returns all the notes under a key that is no queue's, oldest first, and the store's
// time. It blocks, and its failure is no outage.
func (l *Link) ReadNotes(ctx context.Context, key string) ([]throttle.Note, time.Time, error) {
	reply, err := l.askAtOnce(ctx, throttle.Request{Key: key, Scopes: make([]throttle.Scope, 1)})
	return reply.Notes, reply.Now, err
}

// WriteNotes writes notes under such a key, likewise.
func (l *Link) WriteNotes(ctx context.Context, key string, notes []throttle.Note) error {
	_, err := l.askAtOnce(ctx, throttle.Request{Key: key, Member: l.member, Seq: l.seq.Add(1), Scopes: make([]throttle.Scope, 1), Notes: notes})
	return err
}

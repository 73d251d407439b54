package scope

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/meter"
)

// Covers has to agree with the keys: calls that share a scope share each that covers it.
func TestAWidthCoversThoseWhoseCallsAllShareItsKey(t *testing.T) {
	var calls []Call
	for credential := range uint64(2) {
		for resource := range uint64(4) {
			calls = append(calls, Call{Credential: 1 + credential, Endpoint: 10 + resource/2, Resource: 20 + resource})
		}
	}
	for wide := range Widths {
		for narrow := range Widths {
			escapes := slices.ContainsFunc(calls, func(c Call) bool {
				return c.Key(narrow) == calls[0].Key(narrow) && c.Key(wide) != calls[0].Key(wide)
			})
			assert.Equal(t, !escapes, wide.Covers(narrow), "whether %q covers %q", wide, narrow)
		}
	}
}

func TestASpreadSpansAScopeOnlyIfItVariesInEachWay(t *testing.T) {
	var oneUser, manyUsers Spread
	for i := range uint64(3) {
		oneUser.Add(Call{Credential: 1, Endpoint: 5, Resource: 10 + i}, AnyEndpoint)
		manyUsers.Add(Call{Credential: 1 + i, Endpoint: 5, Resource: 10 + i}, AnyEndpoint)
	}
	assert.False(t, oneUser.Spans(AnyEndpoint, 2))
	assert.True(t, manyUsers.Spans(AnyEndpoint, 3))
	assert.False(t, manyUsers.Spans(AnyEndpoint, 4))
}

type until meter.Time

func (u until) Expires() meter.Time { return meter.Time(u) }

func TestATableIsBoundedAndKeepsWhatLastsLongest(t *testing.T) {
	var table Table[until]
	ban := Key{Width: AnyEverything}
	table.Put(0, ban, until(time.Hour))
	for i := range uint64(5 * MaxEntries) {
		table.Put(0, Key{What: i}, until(time.Minute))
	}
	assert.Len(t, slices.Collect(table.All(0)), MaxEntries)
	assert.Equal(t, until(time.Hour), table.Get(time.Minute, ban))
	assert.Len(t, slices.Collect(table.All(time.Minute)), 1)
	assert.Zero(t, table.Get(time.Hour, ban))
}

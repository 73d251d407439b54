package throttle_test

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/sluice/sluice/throttle"
)

// table stands for a database: rows of JSON, changed in a transaction.
type table struct {
	tx   sync.Mutex
	rows map[string][]byte
}

func (t *table) Policy() throttle.Policy { return throttle.Policy{Timeout: time.Second} }

func (t *table) Spend(_ context.Context, req throttle.Request) (throttle.Reply, error) {
	t.tx.Lock()
	defer t.tx.Unlock()
	var ledger throttle.Ledger
	if row, ok := t.rows[req.Key]; ok {
		if err := json.Unmarshal(row, &ledger); err != nil {
			return throttle.Reply{}, err
		}
	}
	reply := ledger.Apply(time.Now(), req)
	row, err := json.Marshal(ledger)
	if err != nil {
		return throttle.Reply{}, err
	}
	t.rows[req.Key] = row // it may be deleted at ledger.Expires()
	return reply, nil
}

// A Store of your own locks a row, applies the request to its Ledger, and saves it.
func ExampleLedger() {
	var store throttle.Store = &table{rows: map[string][]byte{}}

	for _, process := range []string{"a", "b", "c"} {
		reply, err := store.Spend(context.Background(), throttle.Request{
			Key:    "api.example.com",
			Member: process,
			Scopes: []throttle.Scope{{Limit: throttle.Window(2, time.Hour)}},
			Calls:  []throttle.Call{{Cost: 1}},
		})
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Println(process, reply.Decisions[0].Granted)
	}
	// Output:
	// a true
	// b true
	// c false
}

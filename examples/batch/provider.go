package main

import (
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

const (
	host      = "api.example.com"
	perSecond = 300
)

// newProvider stands in for an API that does not publish its limit: past it, a call gets a 429 and no more.
func newProvider() *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		Limit:   transporttest.Bucket(perSecond, time.Second, perSecond/3),
		Latency: func() time.Duration { return 30 * time.Millisecond },
	})
}

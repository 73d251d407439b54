package scenario

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// repository returns a call whose path has a name in it that no other call's has.
func repository(i int) request {
	name := []byte("aaa")
	for place := range name {
		name[place] += byte(i % 26)
		i /= 26
	}
	return request{role: limited, target: "GET /repos/octocat/" + string(name)}
}

func TestAJobOverPathsWithNamesKeepsToItsQuota(t *testing.T) {
	for name, workers := range map[string]int{"one worker": 1, "ten workers": 10, "fifty workers": 50} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: 50 * time.Millisecond})
			r.provide(limit{algorithm: fixedWindow, size: 200, period: 30 * time.Second, headers: gitHubHeaders}.rule())
			r.pool(workers, 3*time.Minute, repository)

			calls := r.wait()
			assert.Len(t, rejections(calls), 1, "A backlog of minutes tests the quota once.")
			atLeast(t, "calls", len(calls), 6*200)
			for _, c := range calls {
				assert.True(t, c.served(), "%v", c)
			}
		})
	}
}

func TestAQuotaOfManyEndpointsIsTestedBeforeItRefusesANewOne(t *testing.T) {
	inBubble(t, "an hour", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(under("/repos"), limit{algorithm: fixedWindow, size: 50, period: time.Hour, headers: gitHubHeaders}.rule()))
		for i := range 50 {
			r.do(repository(i))
		}
		other := r.do(request{target: "GET /status"})
		assert.True(t, other.served(), "%v", other)
		assert.LessOrEqual(t, other.wait(), PromptWait)
	})
}

package queue_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// A toyClient speaks a protocol in which each command gets a one-line answer:
// "OK ...", "BUSY <duration>" or "ERROR ...". Only GET is safe to repeat.
type toyClient struct {
	engine   *queue.Engine
	exchange func(host, command string) string
}

func (c *toyClient) do(ctx context.Context, host, command string) (string, error) {
	call := queue.Call{To: queue.Destination{Host: host}, Request: command}
	defer call.Finish()

	var answer string
	send := func() error {
		answer = c.exchange(host, command)
		call.Report(ctx, toyOutcome(command, answer), nil)
		return nil
	}
	err := c.engine.Run(ctx, &call, send, nil)
	// If only a retry was refused, the earlier answer tells the caller more.
	if _, refused := errors.AsType[*queue.Error](err); refused && call.Attempt().Number > 0 {
		return answer, nil
	}
	return answer, err
}

// toyOutcome is all that the engine needs to know of the protocol's answers.
func toyOutcome(command, answer string) queue.Outcome {
	status, detail, _ := strings.Cut(answer, " ")
	switch status {
	case "OK":
		return queue.Outcome{Result: queue.ResultDone}
	case "BUSY":
		// The server did nothing, so any command may be sent again.
		after, _ := time.ParseDuration(detail) // with no hint, the queue slows down instead
		return queue.Outcome{Result: queue.ResultThrottled, Slow: true, After: max(after, 0), Retry: true}
	default:
		return queue.Outcome{Result: queue.ResultFailed, Retry: strings.HasPrefix(command, "GET ")}
	}
}

// To add a protocol, give an Engine a policy for each host, and turn each answer into
// an Outcome. The Engine does the waiting, pausing and retrying.
func ExampleEngine() {
	policy := &queue.Policy{Pattern: "*", Wildcard: true, Limit: throttle.Leaky(100, time.Second)}
	if err := policy.Prepare(false); err != nil {
		fmt.Println(err)
		return
	}
	answers := []string{"BUSY 10ms", "OK stored", "ERROR disk", "OK blue", "ERROR disk"}
	client := &toyClient{
		engine: queue.NewEngine(queue.EngineConfig{
			Resolve: func(to queue.Destination) (string, *queue.Policy) { return to.Host, policy },
		}),
		exchange: func(_, command string) string {
			answer := answers[0]
			answers = answers[1:]
			fmt.Printf("  %s -> %s\n", command, answer)
			return answer
		},
	}

	for _, command := range []string{"SET colour blue", "GET colour", "SET colour red"} {
		answer, err := client.do(context.Background(), "cache.example.com", command)
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Println(answer)
	}
	// Output:
	//   SET colour blue -> BUSY 10ms
	//   SET colour blue -> OK stored
	// OK stored
	//   GET colour -> ERROR disk
	//   GET colour -> OK blue
	// OK blue
	//   SET colour red -> ERROR disk
	// ERROR disk
}

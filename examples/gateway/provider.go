package main

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

type request struct {
	Model     string `json:"model"`
	Prompt    string `json:"prompt"`
	MaxTokens int    `json:"max_tokens"`
}

// A chunk is one line of an answer. Only the last has a Usage.
type chunk struct {
	Text  string `json:"text,omitempty"`
	Usage int    `json:"usage,omitempty"`
}

// provider stands in for a model's API. It streams the same answer to any prompt.
func provider(perWord time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		lines := json.NewEncoder(w)
		for word := range strings.FieldsSeq("It lets water through, evenly.") {
			if lines.Encode(chunk{Text: word + " "}) != nil || http.NewResponseController(w).Flush() != nil {
				return
			}
			time.Sleep(perWord)
		}
		_ = lines.Encode(chunk{Usage: 300})
	}
}

// newKeyedProvider stands in for an API that holds each key to its tokens a minute.
func newKeyedProvider() *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		Latency: func() time.Duration { return 50 * time.Millisecond },
		Rules: []transporttest.Rule{{
			Key: transport.KeyByHeader("X-Api-Key"),
			KeyLimit: func(key string) transporttest.Limit {
				return transporttest.Bucket(tokensAMinute[key], time.Minute, tokensAMinute[key])
			},
			Cost: func(r *http.Request) int {
				var body request
				_ = json.NewDecoder(r.Body).Decode(&body) // a body that cannot be read costs nothing
				return body.MaxTokens
			},
		}},
	})
}

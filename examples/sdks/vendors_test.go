package sdks_test

import (
	"context"
	"crypto/md5"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go"
	"github.com/google/go-github/v93/github"
	"github.com/openai/openai-go/v3"
	openaioption "github.com/openai/openai-go/v3/option"
	"github.com/slack-go/slack"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/sluice/sluice/examples/sdks"
	"github.com/sluice/sluice/transport/transporttest"
)

// A vendor is an SDK, and the way that its provider answers.
type vendor struct {
	name, host string
	connect    func(*site) client

	success           string
	throttled, failed problem
	hinted            bool // a throttled answer has a Retry-After
	// quota adds the headers that every answer has. It may be nil.
	quota func(http.Header, transporttest.Quota)
	// event is one piece of a streamed answer, with a %s for its text.
	event string
}

// A problem is an error answer, and a test for the SDK's own type for it.
type problem struct {
	status int
	body   string
	is     func(error) bool
}

// A client makes an SDK's calls. Only write is always there.
type client struct {
	write, read func(context.Context) error
	stream      func(context.Context, io.Writer) error
}

func is[E error](check func(E) bool) func(error) bool {
	return func(err error) bool {
		e, ok := errors.AsType[E](err)
		return ok && check(e)
	}
}

func second[T any](_ T, err error) error        { return err }
func third[T, U any](_ T, _ U, err error) error { return err }

func drain(w io.Writer, body io.ReadCloser) error {
	defer body.Close()
	return second(io.Copy(w, body))
}

var vendors = []*vendor{stripeGo, goGitHub, openAIGo, anthropicGo, slackGo, awsSQS}

// connectedAccount is a context key for the Stripe account to act for.
type connectedAccount struct{}

var stripeGo = &vendor{
	name: "stripe", host: "api.stripe.com",
	connect: func(s *site) client {
		c := sdks.Stripe(s.sluice, "sk_test_fake", stripe.BackendConfig{URL: &s.url, LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull}})
		return client{
			write: func(ctx context.Context) error {
				params := &stripe.PaymentIntentCreateParams{Amount: stripe.Int64(500), Currency: stripe.String("eur")}
				if account, ok := ctx.Value(connectedAccount{}).(string); ok {
					params.SetStripeAccount(account)
				}
				return second(c.V1PaymentIntents.Create(ctx, params))
			},
			read: func(ctx context.Context) error { return second(c.V1PaymentIntents.Retrieve(ctx, "pi_1", nil)) },
			stream: func(ctx context.Context, w io.Writer) error {
				pdf, err := c.V1Quotes.PDF(ctx, "qt_1", nil)
				if err != nil {
					return err
				}
				return drain(w, pdf.LastResponse.Body)
			},
		}
	},
	success: `{"id":"pi_1","object":"payment_intent"}`,
	throttled: problem{429, `{"error":{"type":"invalid_request_error","code":"rate_limit"}}`,
		is(func(e *stripe.Error) bool { return e.Code == stripe.ErrorCodeRateLimit })},
	failed: problem{500, `{"error":{"type":"api_error"}}`,
		is(func(e *stripe.Error) bool { return e.Type == stripe.ErrorTypeAPI })},
	quota: func(h http.Header, q transporttest.Quota) {
		if q.RetryAfter > 0 {
			h.Set("Stripe-Rate-Limited-Reason", "endpoint-rate")
		}
	},
	event: "%s",
}

var goGitHub = &vendor{
	name: "github", host: "api.github.com",
	connect: func(s *site) client {
		c, err := sdks.GitHub(s.sluice, "fake", github.WithURLs(&s.url, &s.url))
		require.NoError(s.t, err)
		return client{
			write: func(ctx context.Context) error {
				return third(c.Issues.Create(ctx, "o", "r", github.CreateIssueRequest{Title: "Hello"}))
			},
			read: func(ctx context.Context) error { return third(c.Repositories.Get(ctx, "o", "r")) },
			stream: func(ctx context.Context, w io.Writer) error {
				body, _, err := c.Repositories.DownloadReleaseAsset(ctx, "o", "r", 1, nil)
				if err != nil {
					return err
				}
				return drain(w, body)
			},
		}
	},
	success: `{"id":1}`,
	throttled: problem{403, `{"message":"API rate limit exceeded"}`,
		is(func(e *github.RateLimitError) bool { return e.Message == "API rate limit exceeded" })},
	failed: problem{502, `{"message":"Server Error"}`,
		is(func(e *github.ErrorResponse) bool { return e.Message == "Server Error" })},
	quota: func(h http.Header, q transporttest.Quota) {
		h.Set("X-RateLimit-Resource", "core")
		h.Set("X-RateLimit-Limit", fmt.Sprint(q.Limit))
		h.Set("X-RateLimit-Remaining", fmt.Sprint(q.Remaining))
		h.Set("X-RateLimit-Used", fmt.Sprint(q.Limit-q.Remaining))
		h.Set("X-RateLimit-Reset", fmt.Sprint(time.Now().Add(q.Reset).Round(time.Second).Unix()))
	},
	event: "%s",
}

func openAIClient(s *site) openai.Client {
	return sdks.OpenAI(s.sluice, "fake", openaioption.WithBaseURL(s.url+"/v1/"))
}

func chat(model, text string) openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{Model: model, Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(text)}}
}

var openAIGo = &vendor{
	name: "openai", host: "api.openai.com",
	connect: func(s *site) client {
		c := openAIClient(s)
		return client{
			write: func(ctx context.Context) error { return second(c.Chat.Completions.New(ctx, chat("m", "Hello"))) },
			read:  func(ctx context.Context) error { return second(c.Models.Get(ctx, "m")) },
			stream: func(ctx context.Context, w io.Writer) error {
				events := c.Chat.Completions.NewStreaming(ctx, chat("m", "Hello"))
				defer events.Close() //nolint:errcheck // it was only read
				for events.Next() {
					fmt.Fprint(w, events.Current().Choices[0].Delta.Content)
				}
				return events.Err()
			},
		}
	},
	success: `{"id":"chatcmpl-1","object":"chat.completion","choices":[]}`,
	throttled: problem{429, `{"error":{"type":"requests","code":"rate_limit_exceeded"}}`,
		is(func(e *openai.Error) bool { return e.Code == "rate_limit_exceeded" })},
	failed: problem{500, `{"error":{"type":"server_error"}}`,
		is(func(e *openai.Error) bool { return e.Type == "server_error" })},
	hinted: true,
	quota: func(h http.Header, q transporttest.Quota) {
		h.Set("x-ratelimit-limit-requests", fmt.Sprint(q.Limit))
		h.Set("x-ratelimit-remaining-requests", fmt.Sprint(q.Remaining))
		h.Set("x-ratelimit-reset-requests", q.Reset.Round(time.Millisecond).String())
	},
	event: `data: {"choices":[{"delta":{"content":"%s"}}]}` + "\n\n",
}

var anthropicGo = &vendor{
	name: "anthropic", host: "api.anthropic.com",
	connect: func(s *site) client {
		c := sdks.Anthropic(s.sluice, "fake", anthropicoption.WithoutEnvironmentDefaults(), anthropicoption.WithBaseURL(s.url))
		message := anthropic.MessageNewParams{
			Model: "m", MaxTokens: 100,
			Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Hello"))},
		}
		return client{
			write: func(ctx context.Context) error { return second(c.Messages.New(ctx, message)) },
			read:  func(ctx context.Context) error { return second(c.Models.Get(ctx, "m", anthropic.ModelGetParams{})) },
			stream: func(ctx context.Context, w io.Writer) error {
				events := c.Messages.NewStreaming(ctx, message)
				defer events.Close() //nolint:errcheck // it was only read
				for events.Next() {
					fmt.Fprint(w, events.Current().Delta.Text)
				}
				return events.Err()
			},
		}
	},
	success: `{"id":"msg_1","type":"message","role":"assistant","content":[]}`,
	throttled: problem{429, `{"type":"error","error":{"type":"rate_limit_error"}}`,
		is(func(e *anthropic.Error) bool { return e.Type() == "rate_limit_error" })},
	failed: problem{500, `{"type":"error","error":{"type":"api_error"}}`,
		is(func(e *anthropic.Error) bool { return e.Type() == "api_error" })},
	hinted: true,
	quota: func(h http.Header, q transporttest.Quota) {
		h.Set("anthropic-ratelimit-requests-limit", fmt.Sprint(q.Limit))
		h.Set("anthropic-ratelimit-requests-remaining", fmt.Sprint(q.Remaining))
		h.Set("anthropic-ratelimit-requests-reset", time.Now().Add(q.Reset).UTC().Format(time.RFC3339))
	},
	event: "event: content_block_delta\n" + `data: {"type":"content_block_delta","delta":{"type":"text_delta","text":"%s"}}` + "\n\n",
}

func slackClient(s *site, token string) *slack.Client {
	return sdks.Slack(s.sluice, token, slack.OptionAPIURL(s.url+"/api/"))
}

var slackGo = &vendor{
	name: "slack", host: "slack.com",
	connect: func(s *site) client {
		c := slackClient(s, "xoxb-fake")
		return client{
			write: func(ctx context.Context) error {
				return third(c.PostMessageContext(ctx, "C1", slack.MsgOptionText("Hello", false)))
			},
			read:   func(ctx context.Context) error { return second(c.GetUserInfoContext(ctx, "U1")) },
			stream: func(ctx context.Context, w io.Writer) error { return c.GetFileContext(ctx, s.url+"/files-pri/F1", w) },
		}
	},
	success: `{"ok":true}`,
	throttled: problem{429, `{"ok":false,"error":"ratelimited"}`,
		is(func(e *slack.RateLimitedError) bool { return e.RetryAfter == time.Second })},
	failed: problem{503, `<html>`, is(func(e slack.StatusCodeError) bool { return e.Code == 503 })},
	hinted: true,
	event:  "%s",
}

func awsConfig(url string, own aws.HTTPClient) aws.Config {
	return aws.Config{
		Region: "us-east-1", BaseEndpoint: &url, HTTPClient: own,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "FAKE", SecretAccessKey: "fake"}, nil
		}),
		RetryMaxAttempts: attempts, // as AWS_MAX_ATTEMPTS would set it
	}
}

func sendMessage(ctx context.Context, c *sqs.Client, url string) error {
	return second(c.SendMessage(ctx, &sqs.SendMessageInput{QueueUrl: aws.String(url + "/1/q.fifo"), MessageBody: aws.String("Hello")}))
}

var awsSQS = &vendor{
	name: "sqs", host: "sqs.us-east-1.amazonaws.com",
	connect: func(s *site) client {
		c := sdks.SQS(s.sluice, awsConfig(s.url, &http.Client{Transport: s.base}))
		return client{
			write: func(ctx context.Context) error { return sendMessage(ctx, c, s.url) },
			read:  func(ctx context.Context) error { return second(c.ListQueues(ctx, &sqs.ListQueuesInput{})) },
		}
	},
	success: fmt.Sprintf(`{"MessageId":"1","MD5OfMessageBody":"%x"}`, md5.Sum([]byte("Hello"))),
	throttled: problem{400, `{"__type":"com.amazonaws.sqs#ThrottlingException"}`,
		is(func(e smithy.APIError) bool { return e.ErrorCode() == "ThrottlingException" })},
	failed: problem{500, `{"__type":"com.amazonaws.sqs#InternalFailure"}`,
		is(func(e smithy.APIError) bool { return e.ErrorCode() == "InternalFailure" })},
}

func (p problem) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(p.status)
	fmt.Fprint(w, p.body)
}

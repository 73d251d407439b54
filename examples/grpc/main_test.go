package main

import (
	"context"
	"net"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
)

func TestNoCallFailsAndNoStreamIsTurnedAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := bufconn.Listen(1 << 16)
		defer serve(listener).Stop()
		inMemory := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) })

		var out strings.Builder
		require.NoError(t, run(t.Context(), &out, "passthrough:///127.0.0.1", inMemory))
		assert.Regexp(t, `^12 streams in 0.4s: 0 failed, 0 turned away and sent again
150 unary calls in \d\.\ds: 0 failed, [1-9]\d? turned away and sent again
$`, out.String())
	})
}

package redisstore_test

import (
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
)

// Every process is given the whole limit, and together they keep to it. Nothing
// contacts Redis until the first call.
func ExampleNew() {
	client := redis.NewClient(&redis.Options{Addr: "redis.example.com:6379"})
	_, err := transport.New(transport.Config{
		Store: redisstore.New(client, redisstore.Options{Prefix: "checkout", Processes: 12}),
		Hosts: map[string]transport.Host{
			"pay.example.com": {Limit: throttle.Leaky(100, time.Second)},
		},
	})
	fmt.Println(err)
	// Output: <nil>
}

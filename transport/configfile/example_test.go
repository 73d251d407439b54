package configfile_test

import (
	"fmt"
	"log"
	"log/slog"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
)

func ExampleLoad() {
	cfg, err := configfile.Load("testdata/example.yaml")
	if err != nil {
		log.Fatal(err)
	}
	cfg.OnEvent = queue.Log(slog.Default()) // what is not plain data is added in code
	if _, err := transport.New(cfg); err != nil {
		log.Fatal(err)
	}

	stripe := cfg.Hosts["api.stripe.com"]
	fmt.Println(stripe.Limit, "from the preset; refunds", stripe.Routes["POST /v1/refunds"].Limit)
	fmt.Println(cfg.Hosts["search.example.com"].Limit)
	// Output:
	// leaky 100/s from the preset; refunds leaky 5/s
	// token 10/s burst 50, window 1000/h
}

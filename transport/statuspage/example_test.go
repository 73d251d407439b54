package statuspage_test

import (
	"log"
	"net/http"
	"time"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/statuspage"
)

func ExampleHandler() {
	t, err := transport.New(transport.Config{})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/debug/sluice", statuspage.Handler(t))
	debug := &http.Server{Addr: "127.0.0.1:6060", Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	log.Fatal(debug.ListenAndServe())
}

package throttle_test

import (
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice/throttle"
)

func ExampleLimit_UnmarshalText() {
	for _, text := range []string{"600 per minute", "10/s burst 50, window 1,000/h", "100/10"} {
		var limit throttle.Limit
		if err := limit.UnmarshalText([]byte(text)); err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(limit)
	}
	// Output:
	// leaky 600/min
	// token 10/s burst 50, window 1000/h
	// limit "100/10": the duration has no unit; add one of ms, s, min, h or day
}

func ExampleLimit_flag() {
	var limit throttle.Limit
	flags := flag.NewFlagSet("crawl", flag.ContinueOnError)
	flags.TextVar(&limit, "limit", throttle.Leaky(1, time.Second), "how fast to call")
	if err := flags.Parse([]string{"-limit", "100/10s"}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(limit)
	// Output: leaky 100/10s
}

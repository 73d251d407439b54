package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file adds up the processes' first guesses at the rate.

const (
	// guessLife is how long a process's guess describes its traffic.
	guessLife = 10 * time.Second
	// minGuess tells a process that has had nothing accepted from one that has no guess.
	minGuess = 0.01
)

// A part is one process's guess at its own part of the rate.
type part struct {
	rate float64
	at   meter.Time
}

func (f *Fleet) isPartial(p *Pace) bool { return f.partial == p && p.failed == 0 }

// Join adds this process's traffic to a copy that has just been made from a Partial
// Summary, which is so old. It returns the news of that, and false if there is none.
func (f *Fleet) Join(now meter.Time, p *Pace, own Traffic, age time.Duration) (Throttle, bool) {
	if age >= guessLife {
		return Throttle{}, false
	}
	f.partial = p
	return f.offer(now, p, perSecond(own.recent(now))), true
}

// offer takes this process's guess, and returns the news of it.
func (f *Fleet) offer(now meter.Time, p *Pace, rate float64) Throttle {
	news := Throttle{Guess: max(rate, minGuess)}
	f.guess("", part{news.Guess, now})
	f.Pool(now, p)
	return news
}

func (f *Fleet) guess(process string, guessed part) {
	if f.guesses == nil || len(f.guesses) >= maxHeard {
		f.guesses = map[string]part{}
	}
	f.guesses[process] = guessed
}

// Pool starts a Pace that has measured nothing from the sum of all processes' guesses. Each
// has seen only its own part of the traffic.
func (f *Fleet) Pool(now meter.Time, p *Pace) {
	var sum float64
	for _, g := range f.guesses {
		if now-g.at < guessLife {
			sum += g.rate
		}
	}
	if p.failed > 0 {
		f.guesses = nil
	} else if sum > p.rate && (p.doubt >= 1 || f.isPartial(p)) {
		p.restart(p.capped(sum), p.doubt)
	}
}

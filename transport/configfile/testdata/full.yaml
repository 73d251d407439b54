# Every setting. Later releases must go on reading this file as it is: add to it, never change it.
max_queues: 5000
total:
  limit: 500/s
  capacity: 20,000
  max_in_flight: 200
hosts:
  pay.example.com:
    limit: [token 10/s burst 50, window 1000/h]
    capacity: 50
    max_in_flight: 8
    max_wait: 2s
    max_pause: 5 minutes
    no_learning: true
    billed: true
    idempotency_header: Request-Id
    max_attempts: 3
    attempt_timeout: 1m30s
    backoff:
      initial: 1s
      max: 5s
      multiplier: 3
    key_header: X-Account
    overall: [100 in flight, 50/s]
    key_limits:
      gold: 100/s
      007:
        - window 600 per minute
        - monthly 5000 UTC of cents
    routes:
      POST /v1/refunds/{id}:
        limit: 5/s
        cost: 2
        billed: yes
  search.example.com:8443: &search
    limit: 100/10s
    max_wait: no_wait
  "*.batch.example.com":
    <<: *search
    max_wait: forever
  free.example.com: {}
  "*":
    limit: none
    capacity: default

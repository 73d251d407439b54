# The service makes 20 calls a second, and the provider allows 50.
# Raise the limit to 25/s and send SIGHUP: the waits and refusals stop.
hosts:
  search.example.com:
    limit: 10/s
    max_wait: 2s

hosts:
  search.example.com:
    limit: 10/min
    max_wait: 10s

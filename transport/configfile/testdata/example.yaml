hosts:
  api.stripe.com:
    preset: stripe
    capacity: 50
    max_wait: 2s
    routes:
      POST /v1/refunds: {limit: 5/s}
  search.example.com:
    limit: [token 10/s burst 50, window 1000/h]
  "*":
    limit: leaky 25/s

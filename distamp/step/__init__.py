"""One update: the backward pass, buckets, the exchange, the loss scale and the optimizer. It knows nothing of runs."""

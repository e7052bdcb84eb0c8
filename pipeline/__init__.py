"""Training. Knows nothing of queues, SQL or HTTP."""

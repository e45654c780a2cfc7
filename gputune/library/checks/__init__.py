"""No kernel gives a result before it has passed on that model of GPU: what it is run on, and what became of it."""

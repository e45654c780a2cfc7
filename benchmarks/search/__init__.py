"""The search, the scheduler, the analytic model, and the cost of tuning."""

"""Which task gets the next round; and, apart from that, the activation-checkpoint planner."""

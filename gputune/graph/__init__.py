"""A network as data: its nodes, their fusion into layers, and the plan that runs them."""

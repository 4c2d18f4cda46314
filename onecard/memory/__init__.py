"""Ways to run a step in less memory without changing it, and the planner that picks among them."""

"""Running schedules on the CPU, and the expert-parallel layer that is built on them."""

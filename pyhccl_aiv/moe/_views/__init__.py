"""Views of a schedule: a summary, a simulated timeline and a plot."""

"""What a rank runs: schedules, their RuntimeConfig images and the model of the workers."""

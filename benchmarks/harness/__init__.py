"""Times one collective at a time in the jobs of several libraries, which are interleaved on the machine."""

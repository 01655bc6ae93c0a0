"""The test suite. Its directories mirror the source; `support` holds what they share."""

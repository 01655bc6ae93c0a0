"""The only modules that use private names of PyTorch. Each name has a test."""

.PHONY: test-pytorch

# PyTorch's own distributed tests, on the aiv backend. Its profiler would log thousands of lines.
test-pytorch: build
	KINETO_LOG_LEVEL=6 $(TEST_ENV)/bin/python tests/torch/upstream_suite.py $(ARGS)

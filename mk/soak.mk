.PHONY: soak

# A million random calls with memory and descriptors flat, then random jobs and kills. ARGS=--help lists the options.
soak: build
	OPENBLAS_NUM_THREADS=1 $(TEST_ENV)/bin/python -m tests.communicator.faults.soak $(ARGS)

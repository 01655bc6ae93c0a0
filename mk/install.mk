.PHONY: test-install

# Builds and installs the package as users do, twice over.
test-install:
	PYTHON=$(PYTHON) tests/install/check.sh

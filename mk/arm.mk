# Many Ascend hosts are Arm. This needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like.
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_EMULATOR ?= qemu-aarch64
ARM_BUILD := build/aarch64

.PHONY: test-arm

# Compiles all native code but the Python extension, and runs the reduction tests under the emulator.
test-arm: build
	$(TEST_ENV)/bin/cmake -S tests/native/reduction -B $(ARM_BUILD) --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX) \
	  -DCMAKE_EXE_LINKER_FLAGS=-static
	$(TEST_ENV)/bin/cmake --build $(ARM_BUILD) --parallel $(shell nproc)
	$(TEST_ENV)/bin/cmake --build $(ARM_BUILD)/product --parallel $(shell nproc)
	REDUCTION_DRIVER="$(ARM_EMULATOR) $(ARM_BUILD)/driver" $(TEST_ENV)/bin/pytest tests/native/reduction

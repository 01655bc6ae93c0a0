# The native code under the sanitizers. Each has an environment and a build of its own, without PyTorch.
# Tests marked `unsanitized` measure memory or need more of it than a sanitizer can shadow.
fault_tests = $(1:%=tests/communicator/faults/test_%.py)
SANITIZED_TESTS ?= $(call fault_tests,fuzzing programs acl mismatches) -k "not differ or lengths"
THREADED_TESTS ?= $(call fault_tests,threads interrupts unawaited_errors)
SANITIZER_asan := address,undefined
SANITIZER_tsan := thread
OPTIMIZE_asan := -O1
OPTIMIZE_tsan := -O0

# Python is not built with a sanitizer, so it must load the runtime first, and libstdc++ for it to intercept.
preload = LD_PRELOAD="$$($(CXX) -print-file-name=lib$(1).so) $$($(CXX) -print-file-name=libstdc++.so)"
# A report on any process fails the run, even on one whose death a test expects.
sanitized_pytest = rm -rf build/$(1)/reports; mkdir build/$(1)/reports; \
  $(2) $(call preload,$(1)) .venv/$(1)/bin/pytest -m "not unsanitized" $(3) $(ARGS); status=$$?; \
  ! find build/$(1)/reports -type f -exec cat {} + | grep '' && exit $$status
reports = log_path=$(abspath build/$(1)/reports)/process

.PHONY: sanitize tsan build-asan build-tsan

# Python frees little at exit, so leaks are left to `make soak` and the mock's resource counts.
sanitize: build-asan
	$(call sanitized_pytest,asan,ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:$(call reports,asan) \
	  UBSAN_OPTIONS=print_stacktrace=1:$(call reports,asan),$(SANITIZED_TESTS))

tsan: build-tsan
	$(call sanitized_pytest,tsan,OPENBLAS_NUM_THREADS=1 \
	  TSAN_OPTIONS=die_after_fork=0:suppressions=$(abspath tests/communicator/faults/tsan.supp):$(call reports,tsan),\
	  $(THREADED_TESTS))

build-asan build-tsan: build-%: .venv/%/pyvenv.cfg
	.venv/$*/bin/pip install --quiet --group test-core
	PATH="$(abspath .venv/$*)/bin:$$PATH" .venv/$*/bin/pip install --quiet --no-build-isolation --editable . \
	  --config-settings=build-dir=build/$* --config-settings=install.strip=false \
	  --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=$(OPTIMIZE_$*) \
	  --config-settings=cmake.define.AIV_SANITIZE=$(SANITIZER_$*)

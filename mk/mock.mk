MOCK_BUILD := build/mock-sanitized
MOCK_CXX = $(CXX) -std=c++20 -O1 -g1 -pthread -fno-sanitize-recover=all -Inative -Ithird_party
MOCK_SOURCES := $(wildcard $(addprefix native/mock_acl/,$(addsuffix /*.cpp,api base execution memory)))

.PHONY: stress-mock

# Racing threads and invalid arguments against the mock, under each sanitizer, in both modes.
stress-mock:
	mkdir -p $(MOCK_BUILD)
	printf '#include "%s"\n' $(MOCK_SOURCES) > $(MOCK_BUILD)/mock.cpp
	for sanitizer in address,undefined thread; do \
	  $(MOCK_CXX) -fsanitize=$$sanitizer -shared -fPIC tests/native/mock_acl/kernels.cpp -o $(MOCK_BUILD)/kernels.o && \
	  $(MOCK_CXX) -fsanitize=$$sanitizer -I. -shared -fPIC $(MOCK_BUILD)/mock.cpp -o $(MOCK_BUILD)/mock.so && \
	  $(MOCK_CXX) -fsanitize=$$sanitizer tests/native/mock_acl/stress.cpp $(MOCK_BUILD)/mock.so -o $(MOCK_BUILD)/stress && \
	  PYHCCL_AIV_MOCK_STRICT=0 $(MOCK_BUILD)/stress $(MOCK_BUILD)/kernels.o 8000 && \
	  PYHCCL_AIV_MOCK_STRICT=1 $(MOCK_BUILD)/stress $(MOCK_BUILD)/kernels.o 2000 || exit 1; \
	done

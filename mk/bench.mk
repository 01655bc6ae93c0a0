# Each MPI gets an environment of its own, as both install a libmpi. Run these with nothing else running.
# OPENBLAS_CORETYPE selects the kernels of an older CPU, which can halve the speed of NumPy's matmul.
BENCH_PYTHON := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(TEST_ENV)/bin/python
BENCH_OUT := build/bench
COLLECTIVES := $(BENCH_PYTHON) benchmarks/collectives.py
MPI_PACKAGE_openmpi := openmpi
MPI_PACKAGE_intelmpi := impi-rt
BENCHES := bench-machine bench-collectives bench-oversubscribed bench-wide bench-variants bench-start \
  bench-moe bench-dispatch bench-failures bench-torch

.PHONY: bench bench-setup $(BENCHES)
.NOTPARALLEL:

bench: $(BENCHES)
$(BENCHES): bench-setup

bench-setup: build .venv/openmpi/.mpi .venv/intelmpi/.mpi
	mkdir -p $(BENCH_OUT)

.venv/%/.mpi: .venv/%/pyvenv.cfg
	$(@D)/bin/pip install --quiet numpy mpi4py $(MPI_PACKAGE_$*)
	touch $@

bench-machine:
	$(CXX) -std=c++20 -O2 -pthread benchmarks/machine.cpp -o $(BENCH_OUT)/machine
	$(BENCH_OUT)/machine

bench-collectives:
	$(COLLECTIVES) --save $(BENCH_OUT)/collectives.json
	$(BENCH_PYTHON) benchmarks/chart.py $(BENCH_OUT)/collectives.json $(BENCH_OUT)/speed.svg

bench-oversubscribed:
	for ranks in 4 8; do $(COLLECTIVES) -n $$ranks -s pooled -s ordinary -b 64 -b 4K -b 64K -b 1M -b 16M || exit 1; done

# Sizes between the powers of two, many ranks, and a size far past every cache and buffer.
bench-wide:
	$(COLLECTIVES) -s pooled -s ordinary -b 100 -b 3000 -b 11000 -b 150000 -b 700000 -b 6000000
	for ranks in 16 32; do \
	  $(COLLECTIVES) -n $$ranks -p openmpi -p intelmpi -s ordinary -c all_to_all_v -c all_reduce -b 4K -b 1M || exit 1; \
	done
	$(COLLECTIVES) -p openmpi -p intelmpi -s ordinary -c all_to_all_v -c all_reduce -b 32M -b 320M --repetitions 3

bench-variants:
	$(BENCH_PYTHON) benchmarks/variants.py

bench-start:
	$(BENCH_PYTHON) benchmarks/start_up.py

bench-moe:
	$(BENCH_PYTHON) benchmarks/moe_plan.py
	$(BENCH_PYTHON) benchmarks/moe_layer.py

bench-dispatch:
	$(BENCH_PYTHON) benchmarks/moe_dispatch.py

bench-failures:
	$(BENCH_PYTHON) benchmarks/failure_latency.py

bench-torch:
	$(BENCH_PYTHON) benchmarks/torch_backend.py

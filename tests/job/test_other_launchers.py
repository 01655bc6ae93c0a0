import socket
import sys

import pytest

import pyhccl_aiv as aiv

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")
PRINT_RANK = "import pyhccl_aiv as aiv; comm = aiv.init(); print(comm.rank, comm.size)"
JOIN_TWICE = f"""
    import multiprocessing, numpy as np, threadpoolctl
    worker = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(10 + aiv.init().size))
    worker.start()
    worker.join()
    assert worker.exitcode == 11
    aiv.init().close()
    comm = aiv.init()
    ranks = aiv.all_gather(np.array([comm.rank], np.int32)).tolist()
    child = subprocess.check_output([sys.executable, "-c", {PRINT_RANK!r}], text=True)
    threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    is_limited = threads <= max(1, len(os.sched_getaffinity(0)) // 2)
    os.write(1, f"{{comm.rank}} {{ranks}} {{is_limited}} child: {{child}}".encode())
"""
EXPECTED_LINES = ["0 [0, 1] True child: 0 1", "1 [0, 1] True child: 0 1"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get_store_variables(rank, port):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def test_init_under_torchrun_joins_job(write_program, run_command, port, default_threads):
    result = run_command(*TORCHRUN, "--master-port", port, "--nproc-per-node", 2, write_program(JOIN_TWICE))
    assert sorted(result.stdout.splitlines()) == EXPECTED_LINES, result.stderr


def test_init_under_mpirun_joins_job(write_program, run_command, default_threads):
    result = run_command(*MPIRUN, "-n", 2, sys.executable, write_program(JOIN_TWICE))
    assert sorted(result.stdout.splitlines()) == EXPECTED_LINES, result.stderr


def test_init_on_cann_spans_hosts(write_program, run_command):
    path = write_program(
        """
        import numpy as np
        from pyhccl_aiv._job import launchers
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        launchers.get_host_identity = lambda: f"host {rank // 2}"
        aiv.mock.imitate("910_93", server=rank // 2)
        received = aiv.init(runtime="cann").all_to_all_v(np.full(4, rank, np.int32), [1] * 4, [1] * 4)
        os.write(1, f"{received}\\n".encode())
        """
    )
    variables = {"ASCEND_HOME_PATH": str(aiv.mock.home()), "PYHCCL_AIV_MOCK_STRICT": "1"}
    result = run_command(*MPIRUN, "-n", 4, sys.executable, path, env=variables)
    assert result.stdout == "[0 1 2 3]\n" * 4, result.stderr


def test_exception_under_mpirun_ends_job(write_program, run_command):
    path = write_program("if aiv.init().rank == 1:\n    raise KeyError('the cause')\ntime.sleep(1000)")
    result = run_command(*MPIRUN, "-n", 2, sys.executable, path, status=None)
    assert result.returncode != 0
    assert "KeyError: 'the cause'" in result.stderr


def test_forked_child_exit_does_not_affect_mpirun_job(write_program, run_command):
    path = write_program(
        """
        comm = aiv.init()
        exit_codes = []
        for exit_child in (sys.exit, lambda: sys.exit(3), lambda: 1 / 0):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                exit_child()
            exit_codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        comm.barrier()
        from mpi4py import MPI
        os.write(1, f"{exit_codes} {MPI.COMM_WORLD.allreduce(1)}\\n".encode())
        """
    )
    assert run_command(*MPIRUN, "-n", 2, sys.executable, path).stdout == "[0, 3, 1] 2\n" * 2


def test_exit_under_mpirun_releases_waiting_peer(write_program, run_command):
    path = write_program("if (comm := aiv.init()).rank == 1:\n    comm.barrier()")
    assert "PeerLostError" in run_command(*MPIRUN, "-n", 2, sys.executable, path, status=1).stderr


def test_mpirun_inside_rank_ignores_inherited_variables(write_program, run_command):
    inner = write_program(
        "comm = aiv.init()\nos.write(1, f'{comm.rank} of {comm.size}\\n'.encode())", "inner.py"
    )
    outer = write_program(
        f"subprocess.run([*{MPIRUN}, '-n', '2', sys.executable, {str(inner)!r}], check=True)"
    )
    assert sorted(run_command("pyhccl-aiv", "run", "-n", 1, outer).stdout.splitlines()) == [
        "0 of 2",
        "1 of 2",
    ]


def test_mpi_startup_without_peer_times_out(write_program, run_command):
    path = write_program(
        """
        from pyhccl_aiv._job import channels
        channels.LOADING_SECONDS = 0
        time.sleep(1000 * int(os.environ["OMPI_COMM_WORLD_RANK"]))
        aiv.init(timeout=0.1)
        """
    )
    result = run_command(*MPIRUN, "-n", 2, sys.executable, path, status=None)
    assert result.returncode != 0
    assert "Timeout" in result.stderr
    assert "wait_for_every_rank_to_start_mpi" in result.stderr


def test_init_on_two_mock_hosts_recommends_torch_backend(run_command, start_command, port):
    new_host_prefix = ("unshare", "-rf", "--pid", "--kill-child")
    if run_command(*new_host_prefix, "true", status=None).returncode:
        pytest.skip("cannot make namespaces here")
    ranks = [
        start_command(*prefix, sys.executable, "-c", PRINT_RANK, env=get_store_variables(rank, port))
        for rank, prefix in enumerate([(), new_host_prefix])
    ]
    for rank in ranks:
        errors = rank.communicate(timeout=200)[1]
        assert "UnsupportedError" in errors
        assert "on 2 hosts" in errors
        assert 'init_process_group("aiv")' in errors


@pytest.fixture
def detect_job(monkeypatch):
    """Detects the job from `variables`, where neither PyTorch nor mpi4py is installed."""
    from pyhccl_aiv._communicator import Options
    from pyhccl_aiv._job import launchers

    def detect(variables):
        for module in ("torch", "torch.distributed", "mpi4py", "mpi4py.MPI"):
            monkeypatch.setitem(sys.modules, module, None)
        for assignment in variables.split():
            monkeypatch.setenv(*assignment.split("="))
        return launchers.detect_job(Options())

    return detect


@pytest.mark.parametrize(
    ("variables", "kind", "text"),
    [
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1", aiv.HcclError, "torchrun.*needs PyTorch"),
        ("RANK=1 WORLD_SIZE=2", aiv.HcclError, "not MASTER_ADDR and MASTER_PORT"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", aiv.HcclError, "mpirun.*needs mpi4py"),
        ("PMI_RANK=0 PMI_SIZE=2", aiv.HcclError, "needs mpi4py"),
        ("PMIX_RANK=0", aiv.HcclError, "needs mpi4py"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", aiv.HcclError, "srun.*needs mpi4py"),
        ("RANK=2 WORLD_SIZE=2", ValueError, "out of range"),
        ("RANK=a WORLD_SIZE=2", ValueError, "must be integers"),
    ],
)
def test_unusable_launcher_variables_raise(detect_job, variables, kind, text):
    with pytest.raises(kind, match=text):
        detect_job(variables)


@pytest.mark.parametrize("variables", ["RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=3"])
def test_single_rank_variables_need_no_package(detect_job, variables):
    assert detect_job(variables).size == 1


def test_mpi_size_mismatch_raises(run_command):
    result = run_command(
        *MPIRUN, "-n", 1, "env", "OMPI_COMM_WORLD_SIZE=4", sys.executable, "-c", PRINT_RANK, status=1
    )
    assert "mpi4py sees rank 0 of 1" in result.stderr

"""`pyhccl-aiv moe`, and the files and timeline behind it."""

import json
import resource
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from click.testing import CliRunner

from pyhccl_aiv import moe
from pyhccl_aiv._cli import main

PARAMS = {"tp": 1, "ep": 2, "seq_size": 256, "all_expert_num": 4, "top_k": 2, "num_cube_cores": 2}
FLAGS = [f"--{name}={value}" for name, value in PARAMS.items()]
FILES = ["runtime_config_input_rank_0.bin", "runtime_config_input_rank_1.bin"]


def run_cli(*args, status=0):
    result = CliRunner().invoke(main, ["moe", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def images(tmp_path):
    moe.plan(**PARAMS).save(tmp_path)
    return tmp_path


def test_plan_command_writes_an_image_per_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    widths = ["--hidden_size", 64, "--intermediate-size", 32, "--dtype_size", 4]
    result = json.loads(run_cli("plan", *FLAGS, *widths, "--backward", "--clamp_limit", 7, "--json"))
    plan = moe.plan(
        backward=True, hidden_size=64, intermediate_size=32, dtype_size=4, clamp_limit=7, **PARAMS
    )
    directory = tmp_path / "multicore_moe_ffn_grad_tp1_ep2_910b"
    assert list_files(directory) == FILES
    assert [(tmp_path / name).read_bytes() for name in result["files"]] == [plan.image(0), plan.image(1)]
    assert (result["max_received_rows"], result["zeroed_slots"]) == (1024, [6, 18])


def test_plan_command_reports_offset_wrap_once(tmp_path):
    assert run_cli("plan", *FLAGS, "--hidden_size", 2**20, "--output_dir", tmp_path).count("wraps") == 1


def test_plan_command_writes_nothing_when_rejected(tmp_path):
    assert "limit is 25600" in run_cli(
        "plan", "--seq_size", 10**6, "--output_dir", tmp_path / "out", status=1
    )
    assert list_files(tmp_path) == []


def test_plan_command_rejects_directory_of_a_larger_job(images):
    assert "more than 1 ranks" in run_cli("plan", *FLAGS, "--ep", 1, "--output_dir", images, status=1)
    run_cli("verify", images)


def test_failed_write_preserves_existing_images(images):
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pyhccl_aiv",
            "moe",
            "plan",
            "--output_dir",
            images,
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and f"File too large: '{images / FILES[0]}'" in result.stderr
    assert list_files(images) == FILES
    assert (images / FILES[0]).read_bytes() == moe.plan(**PARAMS).image(0)


def test_verify_checks_coverage_only_with_the_flags(images):
    assert "To check coverage" in run_cli("verify", images)
    checks = json.loads(run_cli("verify", images, "--tp=2", "--seq_size=512", "--top_k=2", "--json"))[
        "checks"
    ]
    assert set(checks.values()) == {"proved"}
    assert "256 of the 257 rows" in run_cli(
        "verify", images, "--tp=2", "--seq_size=513", "--top_k=2", status=1
    )
    assert "needs all of" in run_cli("verify", images, "--top_k=2", status=2)


def test_verify_leaves_coverage_of_custom_operator_unchecked(tmp_path):
    for name, schedule in zip(FILES, moe.plan(**PARAMS), strict=True):
        schedule.tasks_of("swiglu")["task_type"] = moe.TaskType.ADD_CUSTOM
        (tmp_path / name).write_bytes(moe.to_image(schedule))
    assert "what a custom one covers" in run_cli("verify", tmp_path, "--tp=1", "--seq_size=256", "--top_k=2")


def test_deadlock_error_names_rank_task_and_event(images):
    schedule = moe.load_image(images / FILES[1])
    schedule.thresholds[5] += 1
    (images / FILES[1]).write_bytes(moe.to_image(schedule))
    for subcommand in ("verify", "show"):
        assert "deadlock: rank 1, task 13, event 5" in run_cli(subcommand, images, status=1)


def test_verify_rejects_an_image_past_the_devices_limits(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pyhccl_aiv.moe._schedules.image_layout.MAX_FIXED_LOCAL_EXPERTS", 17)
        moe.plan(ep=1, all_expert_num=17).save(tmp_path)
    assert "17 experts on a rank" in run_cli("verify", tmp_path, status=1)


@pytest.mark.parametrize("subcommand", ["verify", "show"])
@pytest.mark.parametrize(
    ("size", "message"), [(0, "0 bytes"), (4096, "truncated"), (moe.IMAGE_BYTES, "damaged")]
)
def test_error_names_truncated_or_invalid_file(images, subcommand, size, message):
    (images / FILES[1]).write_bytes(b"x" * size)
    output = run_cli(subcommand, images, status=1)
    assert FILES[1] in output and message in output


def test_error_names_missing_image(images):
    (images / FILES[0]).unlink()
    assert f"has no {FILES[0]}" in run_cli("verify", images, status=1)


def test_show_prints_the_operators_and_draws_them(images):
    output = run_cli("show", images, "--rank", 1, "--put_gbps", 5)
    assert all(text in output for text in ("Rank 1 of 2", "up_proj", "0,5,6 -> 7", "put 5 GB/s"))
    assert matplotlib.image.imread(images / "schedule_rank_1.png").std() > 0.1
    result = json.loads(run_cli("show", images, "--json", "-o", images / "plot.svg"))
    assert [op["tasks"] for op in result["operators"]] == [8, 4, 8, 4, 8, 1]
    assert "down_proj" in (images / "plot.svg").read_text()
    assert "from 0 to 1" in run_cli("show", images, "--rank", 2, status=1)


def test_timeline_of_a_serial_plan_is_the_sum_of_its_costs():
    sizes = {"seq_size": 100, "hidden_size": 10, "intermediate_size": 5, "num_cube_cores": 1}
    plan = moe.plan(tp=1, ep=1, all_expert_num=1, top_k=1, **sizes)
    timeline = moe.Timeline(plan.schedules(), moe.CostModel(1e-6, 1e-3, 1e-3, 1))  # A flop or a byte in 1 µs.
    puts, matmuls, swiglu = 2 * 100 * 10 * 2, 2 * 100 * 10 * (10 + 5), 100 * (10 + 5) * 2
    assert timeline.total_us == pytest.approx(puts + matmuls + swiglu + 6)


def test_each_task_starts_as_soon_as_its_worker_and_its_event_allow():
    timeline = moe.Timeline(moe.plan(backward=True, **PARAMS).schedules())
    job = timeline.job
    for entry, start in enumerate(timeline.start_us):
        earlier = (job.worker == job.worker[entry]) & (np.arange(len(job.task)) < entry)
        assert start == pytest.approx(
            timeline.end_us[earlier | (job.signals == job.waits[entry])].max(initial=0)
        )


def test_sized_images_past_the_fixed_limits_are_verified_and_shown(tmp_path):
    flags = [*FLAGS, "--all_expert_num", 40, "--output_dir", tmp_path]
    assert "--layout sized" in run_cli("plan", *flags, status=1)
    run_cli("plan", *flags, "--layout", "sized")
    report = json.loads(run_cli("verify", tmp_path, "--tp=1", "--seq_size=256", "--top_k=2", "--json"))
    assert set(report["checks"].values()) == {"proved"}
    assert "20 local experts, 2 cube cores, 321 tasks, sized layout" in run_cli("show", tmp_path)


def test_verify_rejects_mixed_layouts(images):
    (images / FILES[1]).write_bytes(moe.plan(**PARAMS).image(1, layout="sized"))
    assert "rank 1: its layout is sized, but that of rank 0 is fixed" in run_cli("verify", images, status=1)

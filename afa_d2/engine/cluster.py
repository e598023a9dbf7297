"""The ranks that this command runs, from its arguments or from torchrun's or Slurm's variables."""

import os
import re
import socket
from argparse import Namespace
from dataclasses import dataclass

from ..utils.errors import UserError


@dataclass(frozen=True)
class RankLayout:
    """
    Attributes:
        world_size: the number of ranks on all machines.
        first_rank, first_local_rank: of this command's first process, in the job and on its node.
        process_count: the number of ranks that this command runs.
        url: the ``init_method`` of the process group.
    """

    world_size: int = 1
    first_rank: int = 0
    first_local_rank: int = 0
    process_count: int = 1
    url: str = ""


def detect_rank_layout(args: Namespace) -> RankLayout:
    """Read torchrun's variables, or else ``--num-machines``, srun's and ``--num-gpus``."""
    if min(args.num_gpus, args.num_machines) < 1 or not 0 <= args.machine_rank < args.num_machines:
        raise UserError(
            "Expected --num-gpus >= 1 and 0 <= --machine-rank < --num-machines, got "
            f"{args.num_gpus}, {args.machine_rank} and {args.num_machines}."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return RankLayout(
            world_size=int(os.environ["WORLD_SIZE"]),
            first_rank=int(os.environ["RANK"]),
            first_local_rank=int(os.environ["LOCAL_RANK"]),
            url="env://",
        )
    if args.num_machines == 1 and (task_count := _count_slurm_tasks()) > 1:
        return RankLayout(
            world_size=task_count * args.num_gpus,
            first_rank=int(os.environ["SLURM_PROCID"]) * args.num_gpus,
            first_local_rank=int(os.environ.get("SLURM_LOCALID", 0)) * args.num_gpus,
            process_count=args.num_gpus,
            url=_get_slurm_url() if args.dist_url == "auto" else args.dist_url,
        )
    if args.num_machines > 1 and args.dist_url == "auto":
        raise UserError(
            f"--num-machines {args.num_machines} needs --dist-url tcp://HOST:PORT of machine 0."
        )
    if args.num_machines * args.num_gpus == 1:
        return RankLayout()
    return RankLayout(
        world_size=args.num_machines * args.num_gpus,
        first_rank=args.machine_rank * args.num_gpus,
        process_count=args.num_gpus,
        url=_find_loopback_url() if args.dist_url == "auto" else args.dist_url,
    )


def _count_slurm_tasks() -> int:
    # A batch script has the allocation's variables too, but only srun starts its tasks.
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_batch_script or "SLURM_PROCID" not in os.environ:
        return 1
    return int(_get_first_variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)


def _get_slurm_url() -> str:
    node_list = _get_first_variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    # gpu[03-05,09],cpu1 → gpu03
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
    host = os.environ.get("MASTER_ADDR") or first_node
    if not host:
        raise UserError("Slurm lists no node. Set MASTER_ADDR, or pass --dist-url tcp://HOST:PORT.")
    # Below the ephemeral range, and distinct for jobs and steps that share a node.
    job_id, step_id = (int(os.environ.get(x, 0)) for x in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = os.environ.get("MASTER_PORT") or 20_000 + (job_id + 1009 * step_id) % 10_000
    return f"tcp://{host}:{port}"


def _get_first_variable(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _find_loopback_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"

"""The variables of mpirun: Open MPI's own, or PMI's, as of MPICH, Intel MPI and Cray. No MPI library is used."""

from collections.abc import Mapping

from runner.comm import LOOPBACK
from runner.contracts import Placement
from runner.errors import InputError

from . import slurm
from .rendezvous import bind_address, launcher, number, ports_for, token

# A task's rank and the number of tasks: in the job, and then on its host.
OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
PMI = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
CRAY = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    rank, size, local_rank, local_size = _names(environment)
    knows_host = local_size in environment
    is_sruns = "SLURM_STEP_ID" in environment and (not knows_host or local_size in CRAY)  # As under srun --mpi=pmi2.
    if size not in environment or is_sruns:
        return None
    if (tasks := number(environment, size)) == 1:
        return None
    index = number(environment, rank, below=tasks)
    here = number(environment, local_size) if knows_host else 1
    if here == tasks:
        job_token = token("mpi", environment.get("PMIX_NAMESPACE") or launcher(rank).pid)  # PMI gives a job no name.
        host, ports = LOOPBACK, ports_for(job_token)
    elif environment.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
        host, ports = environment["MASTER_ADDR"], [number(environment, "MASTER_PORT", below=65536)]
        job_token = token("mpi", ports)
    elif slurm.has_started(environment, index, tasks):  # MPICH has srun start one task on each node.
        return None
    else:
        flag = "-x {}={}" if rank in OPEN_MPI else "-genv {} {}"
        raise InputError(
            f"mpirun started {tasks} tasks, and does not tell them the host of rank 0.\n"
            f"Give mpirun {flag.format('MASTER_ADDR', 'THAT_HOST')} {flag.format('MASTER_PORT', 29500)}, "
            "or set cluster=local to have each task train alone."
        )
    replicas = (wanted.get("trainer.devices", 1) or 1) if here == 1 else 1
    # A task cannot see whether other hosts have as many as its own, and all must agree on the counts.
    nodes, devices = (1, tasks) if here == tasks else (tasks, replicas)
    return Placement(
        name="mpirun",
        tasks=[f"rank {task}" for task in range(tasks)],
        index=index,
        replicas=[replicas] * tasks,
        counts={"trainer.nodes": nodes, "trainer.devices": devices},
        host=host,
        ports=ports,
        bind=bind_address(host),
        token=job_token,
        first_device=number(environment, local_rank) if knows_host else 0,
        replicas_on_host=here * replicas,
        **slurm.restart_fields(environment),
    )


def _names(environment: Mapping[str, str]) -> tuple[str, str, str, str]:
    if OPEN_MPI[0] in environment:
        return OPEN_MPI
    return CRAY if CRAY[3] in environment else PMI

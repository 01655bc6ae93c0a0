"""Starts and ends jobs, and connects their ranks.

spawning, fork_server      `spawn`: the caller's side, and the fresh interpreter that forks the ranks
serialization              pickles the function of `spawn` for the ranks, and their results for the caller
message_channel            carries results and failure reports between those processes
supervisor, rank_process   forks, monitors and stops the ranks of `spawn` and `run`; a rank's start and exit
programs, preloading       runs the script or module of `run`; imports libraries before the fork
torchrun                   the environment variables and the store that `env://` needs
failures                   describes each rank's failure and finds the root cause
bootstrap, bootstrap_info  `init`, and the rank, size and token of this process
launchers, channels        detects torchrun, mpirun or srun, and all-gathers through their store or MPI
rendezvous                 shares a communicator's control block among the ranks of one host
waiting                    polling, timeouts and their messages during start-up
thread_pools               divides the cores among the ranks' BLAS and OpenMP pools
import_hooks               configures a module when user code first imports it
"""

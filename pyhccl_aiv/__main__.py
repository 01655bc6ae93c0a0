"""`python -m pyhccl_aiv`, the same as the `pyhccl-aiv` command."""

from ._cli import main

main(prog_name="pyhccl-aiv")
